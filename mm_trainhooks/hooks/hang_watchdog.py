from ..run import Listener


class HangWatchdogHook(Listener):
    pass
