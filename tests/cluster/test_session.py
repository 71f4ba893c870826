"""Joining a Ray cluster, and starting one. test_private_cluster.py starts a real one."""

import os
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest

from ebbtide.distributed.ray_session import ray_session
from ebbtide.types.errors import SettingsError


def test_a_running_cluster_is_joined_and_left_running(ray_cluster):
    printed = ray_cluster.python("""
        import os, signal
        from ebbtide.distributed.ray_session import ray_session
        with ray_session("a test") as is_private:
            import ray
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
            job = ray._private.worker.global_worker.core_worker.get_job_config()
            assert os.getcwd() not in job.py_driver_sys_path
            with ray_session("a caller that is connected already"):
                pass
            print(is_private, sum(node["Alive"] for node in ray.nodes()))
        print(ray.is_initialized())
    """)
    assert printed.split() == ["False", "2", "False"]


def test_a_private_cluster_is_told_to_reach_nothing_outside(monkeypatch, tmp_path):
    """With a stand-in for Ray: a sandbox sets the same variables, and so could not show this."""
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    ray = mock.Mock(__spec__="ray", **{"is_initialized.return_value": False})
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setitem(sys.modules, "ray._private", ray._private)
    before, seen = dict(os.environ), {}

    def init(address, **options):
        seen.update(os.environ, address=address, **options)
        seen["bootstrap"] = (Path.home() / "ray_bootstrap_config.yaml").read_text().strip()
        seen["public address"] = ray._private.ray_constants.ENABLE_RAY_CLUSTER

    ray.init = init
    with ray_session("a test") as is_private:
        assert is_private
    expected = {
        "address": "local",
        "include_dashboard": False,
        "bootstrap": "{}",
        "public address": False,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }
    assert {name: seen[name] for name in expected} == expected
    assert dict(os.environ) == before
    ray.shutdown.assert_called_once()


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("ray://127.0.0.1:10001", "is not HOST:PORT"),
        ("127.0.0.1", "is not HOST:PORT"),
        ("127.0.0.1:99999", "is not HOST:PORT"),
        ("127.0.0.1:{port}", "no Ray cluster answers at 127.0.0.1"),
        ("auto", "no Ray cluster runs on this machine"),
    ],
)
def test_a_wrong_address_is_refused_before_ray_is_imported(monkeypatch, tmp_path, address, cause):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.delitem(sys.modules, "ray", raising=False)  # another test may have imported it
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = address.format(port=deaf.getsockname()[1])
        with pytest.raises(SettingsError, match=cause), ray_session("a test", address):
            pass
    assert "ray" not in sys.modules


def test_without_ray_the_error_names_the_flag_and_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SettingsError, match=r"-dp needs Ray.*\[cluster\]"), ray_session("-dp"):
        pass
