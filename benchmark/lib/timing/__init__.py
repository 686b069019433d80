"""Helpers of speed.py: the workload and the contestants."""
