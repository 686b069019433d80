"""Helpers of ablate.py: the mistakes, the arms, how they are measured, and their effects."""

from lib import launching  # noqa: F401 - before any of them imports the package
