import contextlib
import dataclasses
import faulthandler
import json
import os
import pickle
import random
import signal
import socket
import sys
import tempfile
import time
import traceback
import uuid
from pathlib import Path

import numpy as np
import torch

from . import main
from .options import Options

_ONE_LAUNCH = dict(at={}, on_rank=None, env={}, before=None, drive=None)
_SHOW_STACKS = signal.SIGXCPU
_uninterrupted = {}


def wait_for(condition, seconds=60, what='a condition'):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f'gave up waiting for {what}'
        time.sleep(0.01)


def free_port():
    """Below local-slurm's, and the kernel's own, which another test's gloo may take meanwhile."""
    while True:
        port = random.SystemRandom().randrange(10000, 20000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(('127.0.0.1', port))
            return port


def _child(folder, options, rank, log, rendezvous):
    code = 1
    try:
        os.setsid()
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        sys.stdout = sys.stderr = sys.__stdout__ = sys.__stderr__ = os.fdopen(1, 'w', buffering=1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        faulthandler.register(_SHOW_STACKS, 1)
        os.fsync = os.fstat  # no test cuts the power, and a killed process loses no cached page
        random.seed()  # as in a new process
        np.random.seed()
        torch.seed()
        os.environ.update(RANK=str(rank), TOY_RENDEZVOUS=rendezvous)
        main.run_rank(folder, options)
        code = 0
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


class Launch:
    """Each rank is forked from this warm process, into a session of its own."""

    def __init__(self, folder, options):
        name = uuid.uuid4().hex[:8]
        self._log = folder / f'launch_{name}.log'
        self._log.touch()
        self.pids, self.codes = [], None
        rendezvous = f'file://{tempfile.gettempdir()}/toy_rendezvous_{name}'
        self._rendezvous = Path(rendezvous[len('file://'):])
        for rank in range(options.ranks):
            pid = os.fork()
            if not pid:
                _child(folder, options, rank, self._log, rendezvous)
            self.pids.append(pid)

    @property
    def log(self):
        return self._log.read_text(errors='replace')

    def wait(self, expect=0, seconds=120):
        """`expect` is the exit status of every rank, a list of them, or None for any."""
        codes = {}

        def all_exited():
            for pid in set(self.pids) - set(codes):
                done, status = os.waitpid(pid, os.WNOHANG)
                if done:
                    codes[pid] = (-os.WTERMSIG(status) if os.WIFSIGNALED(status)
                                  else os.WEXITSTATUS(status))
            return len(codes) == len(self.pids)

        try:
            wait_for(all_exited, seconds)
        except AssertionError:
            for pid in set(self.pids) - set(codes):
                os.kill(pid, _SHOW_STACKS)
                time.sleep(0.5)
            for pid in set(self.pids) - set(codes):
                os.killpg(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            raise AssertionError(f'the job hangs:\n{self.log}') from None
        finally:
            self._rendezvous.unlink(missing_ok=True)
        self.codes = [codes[pid] for pid in self.pids]
        if expect is not None:
            expected = expect if isinstance(expect, list) else [expect] * len(self.pids)
            assert self.codes == expected, f'exit {self.codes}:\n{self.log[-6000:]}'
        return self

    def survivors(self):
        """Live processes in the sessions of this launch."""
        found = []
        for stat in Path('/proc').glob('[0-9]*/stat'):
            with contextlib.suppress(OSError):
                state, _, _, session = stat.read_text().rpartition(')')[2].split()[:4]
                if int(session) in self.pids and state != 'Z':
                    found.append(int(stat.parent.name))
        return found


class Job:
    def __init__(self, folder, **options):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.work_dir = self.folder / 'work'
        self.options = Options(**options)

    def start(self, **changes):
        return Launch(self.folder, dataclasses.replace(self.options, **changes))

    def launch(self, expect=0, **changes):
        return self.start(**changes).wait(expect)

    def command(self, **changes):
        """Arguments that make `python`, `torchrun` or `srun python` run this job for real."""
        path = self.folder / f'options_{uuid.uuid4().hex[:8]}.pickle'
        path.write_bytes(pickle.dumps(dataclasses.replace(self.options, **changes)))
        return ['-m', 'harness.main', str(self.folder), str(path)]

    def events(self, kind, rank=0):
        trace = self.folder / f'trace_{rank}.jsonl'
        lines = trace.read_text().split('\n')[:-1] if trace.exists() else []
        return [event for event in map(json.loads, lines) if event['event'] == kind]

    def forget_events(self):
        for trace in self.folder.glob('trace_*.jsonl'):
            trace.unlink()

    @property
    def steps(self):
        return self.events('step')

    @property
    def iterations(self):
        return [step['iter'] for step in self.steps]

    @property
    def stages(self):
        return [(stage['name'], stage['iter']) for stage in self.events('stage')]

    @property
    def result(self):
        return self.events('result')[-1]

    @property
    def status(self):
        return json.loads((self.work_dir / 'status.json').read_text())

    @property
    def checkpoints(self):
        return sorted(self.work_dir.glob('iter_*_inneriter_*.pth'))

    def uninterrupted(self, **changes):
        """The same job, run once in one go. Tests with equal options share it."""
        options = dataclasses.replace(self.options, **{**_ONE_LAUNCH, **changes})
        if repr(options) not in _uninterrupted:
            job = Job(self.folder / f'uninterrupted_{len(_uninterrupted)}', **vars(options))
            job.launch()
            _uninterrupted[repr(options)] = job
        return _uninterrupted[repr(options)]

    def move_checkpoints_to_out_dir(self):
        """As a release without run ids left a work dir whose hook had that argument."""
        out_dir = self.folder / 'out'
        out_dir.mkdir()
        status = {**self.status, 'checkpoint': str(out_dir / self.checkpoints[-1].name)}
        (self.work_dir / 'status.json').write_text(json.dumps(status))
        for path in self.checkpoints:
            path.rename(out_dir / path.name)
        self.options.hooks = [{**self.options.hooks[0], 'out_dir': str(out_dir)},
                              *self.options.hooks[1:]]

    def assert_exact_over(self, *stops):
        """Stops it at each of these, and finishes it. Returns what the launches logged."""
        logs = [self.launch(at={stop: 'SIGTERM'}, expect=75).log for stop in stops]
        log = ''.join([*logs, self.launch().log])
        self.assert_same_as_uninterrupted()
        assert 'Not bit-exact' not in log
        return log

    def assert_same_as_uninterrupted(self, repeats=False, **changes):
        """`repeats` allows iterations to be trained twice, as after a kill."""
        straight = self.uninterrupted(**changes)
        for rank in range(self.options.ranks):
            for kind in ('step', 'validation'):
                events = self.events(kind, rank)
                if repeats:
                    events = list({event['iter']: event for event in events}.values())
                expected = straight.events(kind, rank)
                for got, wanted in zip(events, expected):
                    assert got == wanted
                assert len(events) == len(expected)
            assert self.events('result', rank)[-1] == straight.events('result', rank)[-1]
