"""Scores of predictions, and the rows that they are taken on."""
