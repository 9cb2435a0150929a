from ..run import Listener


class DataCacheOperator(Listener):
    pass
