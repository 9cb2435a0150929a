"""Actions for real launches, which get their options as a pickle and so need to import them."""
import os
import signal
import time
from pathlib import Path

from mm_trainhooks import cli
from mm_trainhooks.stopping import status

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


def stop_by_command(runner):
    cli.main(['stop', runner.work_dir])
    wait_for(lambda: status.read(Path(runner.work_dir)).get('asked_to_stop'))


def kill_once_saved(runner):
    """The first checkpoint of ours is written in the background, which may take any time."""
    wait_for(lambda: any(Path(runner.work_dir).glob('iter_*_inneriter_*.pth')))
    os.kill(os.getpid(), signal.SIGKILL)


def dawdle(runner):
    time.sleep(0.25)
