"""Keeps what numba compiles on disk, so that a new loader worker need not compile it again."""
