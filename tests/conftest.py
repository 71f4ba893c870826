"""Fixtures and settings for the whole suite."""

import gc
import os
import signal
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings

from tests.checkpoints import SMOL_135M, SMOL_360M, write_checkpoint
from tests.pooling_models import write_encoder, write_modules

# Or `--device auto` would move the whole suite to a GPU. `make test-gpu` sets this.
if not os.environ.get("EBBTIDE_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Triton reads this once, as it is imported, and transformers may be the first to do that.
    os.environ["TRITON_INTERPRET"] = "1"

# The test processes fill the cores already, and torch's threads spin while they wait for one.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# With torch and transformers imported, a full collection takes a second.
gc.set_threshold(10_000)

# A shell's background job ignores Ctrl-C, and so would every program that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The same examples on every run, and no test fails because the machine is busy.
settings.register_profile(
    "ebbtide",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("ebbtide")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """By file, but the files that take turns on the Ray cluster all go to one process."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):  # xdist has no public way to group files
            return "ray" if nodeid.startswith("tests/cluster/") else super()._split_scope(nodeid)

    return Scheduling(config, log) if config.getoption("dist") == "loadfile" else None


@pytest.fixture(scope="session")
def _collect_after_growth():
    resident = 0

    def collect():
        nonlocal resident
        if psutil.Process().memory_info().rss > resident + (512 << 20):
            gc.collect()
            resident = psutil.Process().memory_info().rss

    return collect


@pytest.fixture(scope="module", autouse=True)
def _no_large_garbage(_collect_after_growth):
    """The collector counts objects, and a real model in a cycle is few of them."""
    yield
    _collect_after_growth()


@pytest.fixture
def frozen_heap():
    """For a test in which full collections are many. They skip all that was there before it."""
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "unfreeze", lambda: None)
        yield
    gc.unfreeze()


def hub_folder(model: str) -> Path:
    from ebbtide.config.model import ModelSettings
    from ebbtide.weights.files import locate_model

    return locate_model(ModelSettings(model=model), with_weights=True).folder


@pytest.fixture(scope="session")
def smol_135m() -> Path:
    """SmolLM2-135M-Instruct's folder in the hub cache. Edit only a `copy_checkpoint` of it."""
    return hub_folder(SMOL_135M)


@pytest.fixture(scope="session")
def smol_360m() -> Path:
    """SmolLM2-360M-Instruct's folder in the hub cache."""
    return hub_folder(SMOL_360M)


@pytest.fixture(scope="session")
def gpt2() -> Path:
    """GPT-2's folder in the hub cache."""
    return hub_folder("openai-community/gpt2")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory) -> Path:
    """`write_checkpoint` with its defaults. Shared by all tests, so never edited."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def long_llama(tmp_path_factory):
    """A tiny model whose context is long enough for a request to be caught while it runs."""
    return write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=32_768)


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory) -> Path:
    folder = write_encoder(tmp_path_factory.mktemp("embedder"))
    return write_modules(folder, prompts={"query": "query: "})


@pytest.fixture(scope="session")
def tiny_reranker(tmp_path_factory) -> Path:
    return write_encoder(tmp_path_factory.mktemp("reranker"), labels=["relevant"])


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """The data sets that lie beside the checkout. Skips the test where they are absent."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent")
    return folder
