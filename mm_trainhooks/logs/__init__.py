"""Numbers on their way to the stack's logs and trackers."""
