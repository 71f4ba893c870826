"""Joining a Ray cluster, and starting a private one."""

import json
import socket
import sys

import pytest

from ebbtide.cluster.session import ray_session
from ebbtide.types.errors import SettingsError


def test_a_running_cluster_is_joined_and_left_running(ray_cluster):
    printed = ray_cluster.python("""
        from ebbtide.cluster.session import ray_session
        with ray_session("a test") as is_private:
            import ray
            with ray_session("a caller that is connected already"):
                pass
            print(is_private, sum(node["Alive"] for node in ray.nodes()))
        print(ray.is_initialized())
    """)
    assert printed.split() == ["False", "2", "False"]


def test_a_private_cluster_stays_on_loopback_and_leaves_nothing(sandbox):
    printed = sandbox.python("""
        import json, os, psutil, signal
        from ebbtide.cluster.session import ray_session
        before = dict(os.environ)
        with ray_session("a test") as is_private:
            import ray
            processes = psutil.Process().children(recursive=True)
            [reporter] = [each for each in processes if "dashboard.py" in " ".join(each.cmdline())]
            seen = {
                "private": is_private,
                "worker's home": ray.get(ray.remote(lambda: os.environ["HOME"]).remote()),
                "asks no cloud": os.listdir(reporter.environ()["HOME"]),
                "token": reporter.environ()["RAY_AUTH_MODE"],
                "listens": sorted({
                    connection.laddr.ip.removeprefix("::ffff:")
                    for each in processes if each.is_running()
                    for connection in each.net_connections() if connection.status == "LISTEN"
                }),
            }
        seen["left"] = [each.name() for each in psutil.wait_procs(processes, 30)[1]
                        if each.status() != "zombie"]
        seen["changed"] = [name for name in before if os.environ[name] != before[name]]
        seen["sigterm"] = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        print(json.dumps(seen))
    """)
    seen = json.loads(printed.splitlines()[-1])
    assert "ray_bootstrap_config.yaml" in seen.pop("asks no cloud")
    assert seen == {
        "private": True,
        "worker's home": sandbox.environment["HOME"],
        "token": "token",
        "listens": ["127.0.0.1"],
        "left": [],
        "changed": [],
        "sigterm": True,
    }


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
