"""Every test that needs Ray lies in this folder, and reaches it through a `Sandbox`."""

import contextlib
import fcntl
import os

import pytest

from tests.cluster.sandbox import Sandbox


@contextlib.contextmanager
def _locked(path):
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@pytest.fixture(scope="session")
def _run_folder(tmp_path_factory):
    """What all the processes of one run of pytest have in common."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="package")
def _shared_cluster(_run_folder):
    pointer = _run_folder / "ray-sandbox"
    with _locked(_run_folder / "ray-start.lock"):
        if pointer.exists():
            sandbox = Sandbox(pointer.resolve())
        else:
            sandbox = Sandbox.start(nodes=2)
            pointer.unlink(missing_ok=True)
            pointer.symlink_to(sandbox.folder)
    yield sandbox
    with _locked(_run_folder / "ray-start.lock"):
        sandbox.__exit__()


@pytest.fixture(scope="module")
def ray_cluster(_shared_cluster, _run_folder):
    """Two nodes of four CPUs each, started once. One file of tests has them at a time."""
    with _locked(_run_folder / "ray-use.lock"):
        yield _shared_cluster


@pytest.fixture
def sandbox():
    """One with no cluster, for a program that starts a private one."""
    with Sandbox.start(nodes=0) as empty:
        yield empty
