"""The actor through which a job's requests reach Ray Data, so no node needs to see the file."""

import asyncio
from collections import defaultdict


class Feed:
    """Keeps each chunk until its answers are written, so that a task may be run again."""

    def __init__(self) -> None:
        self._chunks: defaultdict[int, asyncio.Future[bytes]] = defaultdict(asyncio.Future)
        self._num_written = 0

    async def offer(self, index: int, chunk: bytes) -> None:
        self._chunks[index].set_result(chunk)

    async def take(self, index: int) -> list[bytes]:
        """Waits for the chunk, which is what keeps Ray from reading far ahead of the output."""
        return [] if index < self._num_written else [await asyncio.shield(self._chunks[index])]

    async def drop(self, index: int) -> None:
        """Chunks are written in order, but Ray may run these calls in any."""
        self._num_written = max(self._num_written, index + 1)
        del self._chunks[index]
