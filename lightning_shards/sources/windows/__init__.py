"""Sliding windows over the rows of another source."""
