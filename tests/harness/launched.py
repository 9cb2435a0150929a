"""`mm-trainhooks run` around a toy job whose config has none of our hooks.

`run` is the real one, in a process of its own. Only its command is forked and not executed.
"""
import dataclasses
import os
import signal
import sys
import traceback

from mm_trainhooks import cli
from mm_trainhooks.launching import attempt, processes
from mm_trainhooks.launching.startup.sitecustomize import watch_imported

from .jobs import Job, Launch, wait_for

HOOK = 'AutoResumeHook(save_every=5)'


def _in_a_fork(function):
    pid = os.fork()
    if not pid:
        code = 99
        try:
            code = function()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)
    return pid


def signal_the_launcher(number):
    """An action. The step waits for the signal to come back, so that the run is not over first."""
    def action(runner):
        arrived = []
        ours = signal.signal(number, lambda *args: arrived.append(ours(*args)))
        os.kill(int(os.environ['LAUNCHER_PID']), number)
        wait_for(lambda: arrived)
        signal.signal(number, ours)
    return action


class Launched(Job):
    def __init__(self, folder, **options):
        super().__init__(folder, **{'hooks': [], **options})

    def uninterrupted(self, **changes):
        return super().uninterrupted(**{'hooks': [dict(type='AutoResumeHook')], **changes})

    def run(self, *launches, hooks=(HOOK,), expect=0, shell=None, env=None, flags=()):
        """Each of `launches` changes the options of one launch; the last stands for all later.

        `shell(launch)` gives the exit status of a script around the ranks. Returns what `run` said.
        """
        log = self.folder / 'run.log'
        words = [*flags, '--hooks', *hooks]
        pid = _in_a_fork(lambda: self._serve(list(launches) or [{}], words, shell, env or {}, log))
        try:
            wait_for(lambda: os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT), 120,
                     'run to end')
        except AssertionError:
            os.killpg(pid, signal.SIGKILL)
            raise
        finally:
            status = os.waitpid(pid, 0)[1]
        code = os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status)
        assert code == expect, f'exit {code}:\n{log.read_text()}\n{self.log[-5000:]}'
        return log.read_text()

    @property
    def launches(self):
        return len(list(self.folder.glob('launch_*.log')))

    @property
    def log(self):
        logs = sorted(self.folder.glob('launch_*.log'), key=lambda path: path.stat().st_mtime)
        return ''.join(path.read_text(errors='replace') for path in logs)

    def _serve(self, launches, words, shell, env, log):
        os.setsid()
        os.chdir(self.folder)
        os.environ.update(env, LAUNCHER_PID=str(os.getpid()),
                          XDG_STATE_HOME=str(self.folder / 'state'))
        sys.stdout = sys.stderr = log.open('w', buffering=1)
        attempt.WIND_DOWN_SECONDS = float(env.get('WIND_DOWN_SECONDS', attempt.WIND_DOWN_SECONDS))
        attempt.STRAGGLER_SECONDS = float(env.get('STRAGGLER_SECONDS', attempt.STRAGGLER_SECONDS))

        def start(words, env):
            changes = launches.pop(0) if len(launches) > 1 else launches[0]
            return _in_a_fork(lambda: self._command(changes, env, shell))

        processes.start = start
        return cli.main(['run', *words, '--', 'toy'])

    def _command(self, changes, env, shell):
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.environ.update(env)
        watch_imported()
        launch = Launch(self.folder, dataclasses.replace(self.options, **changes))
        if shell:
            return shell(launch)
        codes = launch.wait(None).codes
        if len(codes) > 1:
            return int(any(codes))  # as torchrun
        return codes[0] if codes[0] >= 0 else 128 - codes[0]
