"""A column of pickles in shared memory: their offsets, then the pickles.

No part of it is a Python object, whose reference count would make a reading process copy the page.
"""
from __future__ import annotations

import mmap
import os
import weakref
from multiprocessing import reduction
from typing import Any

WORD = 8


class Block:
    """Owns its descriptor, which is closed with the last table: datasets outlive a run."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))

    def words(self, start: int, count: int) -> Any:
        return self._memory[start:start + count * WORD].cast('q')

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (reduction.DupFd(self.descriptor),)


def _arrive(handle: Any) -> Block:
    return Block(handle.detach())


class Column:
    def __init__(self, block: Block, start: int, count: int) -> None:
        self.block, self.start, self.count = block, start, count
        self._offsets = block.words(start, count + 1)
        self._first = start + (count + 1) * WORD

    @property
    def end(self) -> int:
        end = self._first + self._offsets[self.count]
        return end + -end % WORD

    def read(self, row: int) -> bytes:
        # Not through the mapping, whose pages would swell each worker's size as `top` shows it.
        offset = self._offsets[row]
        return os.pread(self.block.descriptor, self._offsets[row + 1] - offset,
                        self._first + offset)

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self.block, self.start, self.count)
