"""Requests through files in the work dir, which work from any node that sees it."""
from __future__ import annotations

import contextlib
import threading
import time
from pathlib import Path
from typing import Callable

from ..base import files
from .requests import Request, Requests
from .status import HEARTBEAT_SECONDS

_POLL_SECONDS = 0.25
_COMMANDS = {Request.PAUSE: 'mm-trainhooks stop', Request.CANCEL: 'mm-trainhooks stop --cancel',
             Request.PROFILE: 'mm-trainhooks profile', Request.INTERRUPT: 'Ctrl-C',
             Request.PREEMPT: 'a signal to mm-trainhooks run'}


def _path(work_dir: Path, request: Request) -> Path:
    return work_dir / f'.mm_trainhooks.{request.name.lower()}'


def send(work_dir: Path, request: Request, launch_id: str) -> None:
    """It names the launch that it is meant for, so a stale request never stops the next one."""
    files.write_json(_path(work_dir, request), {'launch_id': launch_id})


class ControlThread:
    """Polls for requests and keeps the heartbeat, so that steps never wait for a file system."""

    def __init__(self, work_dir: Path, launch_id: str, requests: Requests,
                 heartbeat: Callable[..., object]) -> None:
        self._work_dir = work_dir
        self._launch_id = launch_id
        self._requests = requests
        self._heartbeat = heartbeat
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name='mm_trainhooks-control',
                                        daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        last_beat = time.monotonic()
        while not self._closed.wait(_POLL_SECONDS):
            for request, command in _COMMANDS.items():
                path = _path(self._work_dir, request)
                message = files.read_json(path)
                if message:
                    with contextlib.suppress(OSError):
                        path.unlink()
                    if message.get('launch_id') == self._launch_id:
                        self._requests.add(request, command)
                        if request in (Request.PAUSE, Request.CANCEL):
                            # Even if the job now hangs or is killed, nobody is to restart it.
                            self._heartbeat(asked_to_stop=True)
            if time.monotonic() - last_beat >= HEARTBEAT_SECONDS:
                last_beat = time.monotonic()
                self._heartbeat()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(HEARTBEAT_SECONDS)
