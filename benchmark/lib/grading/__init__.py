"""Helpers of check.py and exercises.py, and of the parity tests: recordings, their replay, and its grading."""
