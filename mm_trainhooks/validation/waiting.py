"""What ranks do together in a validation, with no shared folder and no timeout of the model's."""
from __future__ import annotations

import contextlib
import itertools
import pickle
from datetime import timedelta
from typing import Any, Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist

from ..base.patching import Patches
from ..base.ranks import Ranks

_NO_TIMEOUT = timedelta(days=7)  # a rank that dies closes its sockets, and the others see that
_CHUNK_BYTES = 1 << 28


class PatientRanks(Ranks):
    """A group on the CPU, in which a rank can wait for rank 0's metric however long it takes."""

    def __init__(self) -> None:
        super().__init__(_NO_TIMEOUT)

    @contextlib.contextmanager
    def meeting_before_collectives(self) -> Iterator[None]:
        """In here, ranks wait for each other in this group before they do so in the model's."""
        def meet_first(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not any(isinstance(each, dist.ProcessGroup) and each is not dist.group.WORLD
                       for each in (*args, *kwargs.values())):
                self.all_gather(None)
            return collective(*args, **kwargs)

        patches = Patches()
        for name in ('barrier', 'broadcast_object_list') if self.size > 1 else ():
            patches.wrap(dist, name, meet_first)
        try:
            yield
        finally:
            patches.undo()

    def collect(self, part: list[Any], size: int) -> list[Any] | None:
        """Returns the predictions of all ranks on rank 0, in the order of the dataset.

        They come one rank at a time, because `gather` would hold all of them twice.
        """
        if self.size == 1:
            return part[:size]
        if not self.is_main:
            data = np.frombuffer(bytearray(pickle.dumps(part, protocol=4)), np.uint8)
            for tensor in (torch.tensor([len(data)]), *torch.from_numpy(data).split(_CHUNK_BYTES)):
                dist.send(tensor, 0, self.group)
            return None
        parts = [part, *map(self._receive, range(1, self.size))]
        return [each for row in itertools.zip_longest(*parts) for each in row
                if each is not None][:size]

    def _receive(self, rank: int) -> list[Any]:
        length = torch.tensor([0])
        dist.recv(length, rank, self.group)
        data = torch.empty(int(length), dtype=torch.uint8)
        for chunk in data.split(_CHUNK_BYTES):
            dist.recv(chunk, rank, self.group)
        return pickle.loads(data.numpy().data)
