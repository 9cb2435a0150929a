"""This process: when it began, and the signals that ask it to stop."""
from __future__ import annotations

import os
import signal
import time
from pathlib import Path

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
_IMPORTED_AT = time.time()
_BOOTTIME = getattr(time, 'CLOCK_BOOTTIME', 7)  # Linux's number; conda's Python 3.8 lacks the name


def process_start() -> float:
    """As a Unix time. Importing torch and building datasets can take minutes of a limit."""
    try:
        ticks = int(Path('/proc/self/stat').read_text().rpartition(')')[2].split()[19])
        age = time.clock_gettime(_BOOTTIME) - ticks / os.sysconf('SC_CLK_TCK')
    except (OSError, AttributeError):
        return _IMPORTED_AT
    # Some containers show a clock that doesn't match their /proc.
    return time.time() - age if age >= 0 else _IMPORTED_AT
