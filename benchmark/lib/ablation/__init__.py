"""Helpers of ablate.py: the mistakes, the arms, how they are measured, and their effects."""
