"""The actor through which a job's requests reach Ray Data, so no node needs to see the file."""

import asyncio
from collections import defaultdict
from typing import Any

Rows = list[dict[str, Any]]


class Feed:
    """Keeps each chunk until its answers are written, so that a task may be run again."""

    def __init__(self) -> None:
        self._chunks: defaultdict[int, asyncio.Future[Rows]] = defaultdict(asyncio.Future)
        self._num_written = 0

    async def offer(self, index: int, rows: Rows, num_written: int) -> None:
        """Ray may run these in any order, and a chunk with nothing to run is written unread."""
        if index >= self._num_written:
            self._chunks[index].set_result(rows)
        for done in range(self._num_written, num_written):
            chunk = self._chunks.pop(done, None)
            if chunk is not None and not chunk.done():
                chunk.set_result([])
        self._num_written = max(self._num_written, num_written)

    async def take(self, index: int) -> Rows:
        """Waits for the chunk, which is what keeps Ray from reading far ahead of the output."""
        if index < self._num_written:
            return []
        return await asyncio.shield(self._chunks[index])
