from ..run import Listener


class GradChecker(Listener):
    pass
