"""The command line: commands, configs and file readers."""
