from ..run import Listener


class PrefetchHook(Listener):
    pass
