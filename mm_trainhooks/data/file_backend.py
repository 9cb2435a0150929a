"""The stack's file back end, as the cache needs it."""


class FileBackend:
    pass
