"""Scores over a stream of batches."""
