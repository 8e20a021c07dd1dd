"""Scoring the fits of a sweep on held-out rows, and choosing the best setting."""
