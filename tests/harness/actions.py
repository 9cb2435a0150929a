"""Actions for real launches, which get their options as a pickle and so need to import them."""
import os
import signal
import time

from .jobs import wait_for


def signal_the_agent(runner):
    """torchrun forwards it. The step waits for that, so that the run is not over first."""
    arrived = []
    ours = signal.signal(signal.SIGTERM, lambda *args: arrived.append(ours(*args)))
    os.kill(os.getppid(), signal.SIGTERM)
    wait_for(lambda: arrived)
    signal.signal(signal.SIGTERM, ours)


def suspend_the_first_attempt(runner):
    if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':
        os.kill(os.getpid(), signal.SIGUSR1)


def dawdle(runner):
    time.sleep(0.25)
