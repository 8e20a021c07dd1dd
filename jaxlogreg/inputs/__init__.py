"""What users pass, checked and turned into arrays. Bad input raises a `ValueError` that names the cause."""
