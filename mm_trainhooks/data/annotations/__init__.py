"""Packs a dataset's large lists and dicts into memory that all processes of a node share."""
