"""Profiles real steps with torch's profiler."""
