"""Gives a block manager its disk tier, and opens the store without holding up the engine."""

import logging
import secrets
import threading
from pathlib import Path

from ebbtide.engine_core.disk_cache.key import KvOrigin, key_of
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.memory.disk_store import KEY_BYTES, DiskStore
from ebbtide.scheduler.budget.step_times import StepTimes
from ebbtide.types.errors import ModelLoadError

logger = logging.getLogger(__name__)


def attach_disk(
    blocks: BlockManager, store: DiskStore | None, origin: KvOrigin, times: StepTimes
) -> None:
    """A folder's key needs the weights' digests, which a thread finds while the model loads."""
    if store is None:
        return
    blocks.attach_disk(store, lambda start, end: times.chunk(start, end - start), origin.files.name)
    if store.folder is None:
        store.open(bytes(KEY_BYTES))  # no other model or process ever sees the file
        return
    arguments = (store, origin, store.folder)
    threading.Thread(target=_open, args=arguments, name="ebbtide-hash", daemon=True).start()


def _open(store: DiskStore, origin: KvOrigin, folder: Path) -> None:
    try:
        store.open(key_of(origin, folder, store.other_builds))
    except (ModelLoadError, OSError) as error:
        logger.warning(
            "The prefixes of %s will not outlast a restart: %s", origin.files.name, error
        )
        store.open(secrets.token_bytes(KEY_BYTES))  # a reset must still be able to clear the folder
