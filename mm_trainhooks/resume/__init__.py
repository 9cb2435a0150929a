"""Choosing, restoring, collecting and saving. resumer.py tells the story."""
