"""Noticing a job that stands still, and saying where."""
