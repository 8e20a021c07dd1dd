"""Ways to add up a sum over rows: by blocks in memory, over devices, and over a stream of chunks."""
