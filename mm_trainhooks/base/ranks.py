"""Talk between ranks on the CPU, apart from the model's own process group."""
from __future__ import annotations

import atexit
import os
from datetime import timedelta
from typing import Any, Callable, TypeVar

import torch.distributed as dist

from . import native_threads, network, torch_internals

T = TypeVar('T')

# Rank 0 may evaluate or write for a long time while the others wait for it. A rank that dies
# closes its sockets, so its peers fail at once whatever this is.
_TIMEOUT = timedelta(hours=2)
_INTERFACE = 'GLOO_SOCKET_IFNAME'
_EXIT_PATIENCE_SECONDS = 2


def rank_and_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def _timeout() -> timedelta:
    """The user's, if they gave one. torch's defaults say nothing of how long metrics take."""
    given = torch_internals.default_group_timeout()
    default = dist.constants.default_pg_timeout
    if dist.get_backend() == 'nccl':  # which has had its own since torch 2.2
        default = getattr(dist.constants, 'default_pg_nccl_timeout', None) or default
    return _TIMEOUT if given is None or given == default else given


def _let_gloo_finish() -> None:
    """A thread of gloo's that enters Python during its shutdown aborts the process.

    A job's last collective comes just before its exit, whose status would be lost.
    """
    native_threads.wait_for_rest(_EXIT_PATIENCE_SECONDS)


def _open_group(rank: int, size: int, timeout: timedelta) -> Any:
    atexit.unregister(_let_gloo_finish)  # once, however many runs the process has
    atexit.register(_let_gloo_finish)
    chosen = network.choose_interface(torch_internals.default_store(), rank, size, timeout)
    given = os.environ.get(_INTERFACE)
    if chosen and given is None:
        os.environ[_INTERFACE] = chosen
    try:
        return dist.new_group(backend='gloo', timeout=timeout)
    except RuntimeError as error:
        tried = (f'{_INTERFACE}={given}' if given else f'interface {chosen}'
                 if chosen and given is None else 'the address of its host name')
        raise RuntimeError(
            f"Rank {rank} could not open mm_trainhooks' gloo group, using {tried}. On every node, "
            f'set {_INTERFACE} to the interface that reaches the other nodes, as `ip -brief '
            f'address` names it. gloo said: {error}') from error
    finally:
        if given is None:
            os.environ.pop(_INTERFACE, None)


class Ranks:
    """Every rank must construct this, and must enter each method, in the same order."""

    def __init__(self, timeout: timedelta | None = None) -> None:
        self.rank, self.size = rank_and_size()
        self.is_main = self.rank == 0
        self.timeout = timeout or (_timeout() if self.size > 1 else _TIMEOUT)
        self.group = _open_group(self.rank, self.size, self.timeout) if self.size > 1 else None
        self.background: Any = None  # the latest collective that nobody waited for at once

    def share(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]

    def decide(self, decision: Callable[[], T]) -> T:
        """Call on rank 0 alone. All ranks get its result, or raise what it raised."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = decision()
            except Exception as error:
                self.share(error)
                raise
        outcome = self.share(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def gather(self, value: T) -> list[T]:
        """All ranks' values on rank 0; an empty list elsewhere."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_main else []
        dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def all_gather(self, value: T) -> list[T]:
        return self.share(self.gather(value))
