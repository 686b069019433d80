"""Readers of the data that only the extras use."""
