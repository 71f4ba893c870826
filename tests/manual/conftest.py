import logging

import huggingface_hub.constants
import pytest

from ebbtide.bench.offline import limits
from tests.manual.stand_ins import write_stand_ins


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """Makes their folder the working one, where nothing can be downloaded."""
    folder = tmp_path_factory.mktemp("manual")
    write_stand_ins(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        patch.setenv("HF_HUB_CACHE", str(folder / "hub"))
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setenv("EBBTIDE_ISA", "portable")  # every CPU has it, and its plans are AVX2's
        # The machine's limits are measured, but on little.
        patch.setattr(limits, "_BUFFER_BYTES", 8 << 20)
        patch.setattr(limits, "_ROUNDS", 1000)
        # A command sets the level for the process, and later tests read the log.
        logger = logging.getLogger("ebbtide")
        level = logger.level
        patch.setattr(logger, "handlers", list(logger.handlers))
        yield folder
        logger.setLevel(level)
