from ..run import Listener, Run


class ProfileOnRequest(Listener):
    def __init__(self, run: Run) -> None: ...
