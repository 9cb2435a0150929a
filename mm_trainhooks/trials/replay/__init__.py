"""Runs a failed step again."""
