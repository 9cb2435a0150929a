"""Keeps a broken stdout or stderr from raising in whoever prints."""
from __future__ import annotations

import errno
import os
import sys
from typing import Any, Callable

from .patching import Patches

# A pipe whose reader has left, a terminal that was closed, a socket whose peer is gone.
_NOBODY_READS = (errno.EPIPE, errno.EIO, errno.ECONNRESET)


def outlive_reader(patches: Patches, any_error: bool = False) -> None:
    """Until `patches` is undone, output that nobody reads any more is dropped.

    With `any_error`, so is output that cannot be written for now, as to a full disk.
    """
    def guard(stream: Any) -> Callable[..., Any]:
        def attempt(method: Callable[..., Any], *args: Any) -> Any:
            try:
                return method(*args)
            except OSError as error:
                if error.errno in _NOBODY_READS:
                    # For good, or the interpreter's last flush would change the exit status.
                    with open(os.devnull, 'wb') as nowhere:
                        os.dup2(nowhere.fileno(), stream.fileno())
                elif not any_error:
                    raise
                return len(args[0]) if args else None
        return attempt

    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, '__dict__'):
            for name in ('write', 'flush'):
                if hasattr(stream, name):
                    patches.wrap(stream, name, guard(stream))
