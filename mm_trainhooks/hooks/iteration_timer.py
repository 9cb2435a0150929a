from ..run import Listener


class IterationTimer(Listener):
    pass
