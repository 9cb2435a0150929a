"""Validation that neither stalls nor ends a run."""
