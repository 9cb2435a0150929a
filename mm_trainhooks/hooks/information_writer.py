from ..run import Listener


class InformationWriter(Listener):
    pass
