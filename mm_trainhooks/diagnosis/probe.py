"""Splits the `step` phase into its parts."""
from ..run import Listener, Run


class StepProbe(Listener):
    """Enters `to_device`, `forward`, `loss`, `backward` and `optimizer`, where it can tell them.

    Get it with `run.shared(StepProbe)`, during set-up or later.
    """

    def __init__(self, run: Run) -> None: ...
