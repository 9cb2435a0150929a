"""Lets all ranks learn of a request on any rank at the same iteration."""
from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from ..base.ranks import Ranks


class Agreement:
    """ORs one word over all ranks. Every rank must make the same calls in the same order.

    The word is on the CPU, so no device is synchronised. It travels while the next iteration
    trains, so no rank waits for a slower one.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._word = torch.zeros(1, dtype=torch.int64)
        self._view = self._word.numpy()
        self._work: Any = None
        if ranks.size > 1:
            self._options = dist.AllreduceOptions()
            self._options.reduceOp = dist.ReduceOp.BOR  # type: ignore[assignment]

    def exchange(self, bits: int) -> int:
        """Send these bits; return those of the round before. A lone rank gets its own at once."""
        if self._ranks.group is None:
            return bits
        agreed = self.finish()
        self._view[0] = bits
        self._work = self._ranks.group.allreduce([self._word], self._options)
        self._ranks.background = self._work
        return agreed

    def settle(self, bits: int) -> int:
        """Send these bits, and wait for them."""
        return self.exchange(bits) | self.finish()

    def finish(self) -> int:
        if self._work is None:
            return 0
        work, self._work = self._work, None
        work.wait()
        return int(self._view[0])
