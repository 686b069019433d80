"""Helpers of report.py: curves, the rules that judge them, and their figure."""
