"""A training run, whichever stack drives it: its protocol, its events and its batches."""


class UnsupportedError(RuntimeError):
    """A runner, loop or loader whose position cannot be followed."""


class ResumeError(RuntimeError):
    """The run cannot go on from its checkpoints."""


class Suspended(SystemExit):
    """The run is saved, and the process should exit with this code."""
