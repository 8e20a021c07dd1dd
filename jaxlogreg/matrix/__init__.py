"""How X is held, placed and multiplied."""
