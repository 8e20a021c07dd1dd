"""What users see of any call: the types of its arguments, its messages and warnings, and its progress bar."""
