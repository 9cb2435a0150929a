from ..run import Listener


class RuntimeProfiler(Listener):
    pass
