"""Compares a stopped run with straight ones."""
