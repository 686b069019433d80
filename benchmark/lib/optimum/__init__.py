"""Helpers of exact.py: a task small enough to list every response, training on it, and the results."""
