"""Checkpoints on disk: their format, writing them safely and reading them back."""
