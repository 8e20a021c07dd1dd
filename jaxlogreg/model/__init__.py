"""The fitted model: its predictions, its table and its file."""
