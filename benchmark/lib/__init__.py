"""Helpers of the benchmark commands."""
