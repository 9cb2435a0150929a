from ..run import Listener


class RuntimeProfilerV2(Listener):
    pass
