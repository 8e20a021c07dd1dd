"""Ways to compute a sum over rows: block by block in memory, across devices, and over a stream of chunks."""
