"""The objective and its derivatives."""
