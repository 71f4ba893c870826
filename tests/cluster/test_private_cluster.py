"""`ebbtide serve -dp 2` where no Ray runs: what it starts, what that opens, and Ctrl-C."""

import os
import signal
import ssl
from pathlib import Path

import psutil
import trustme

from tests.cluster.servers import SandboxedServer, engines_below, processes_with
from tests.server.servers import LONG, Reply, Server, has_ended, wait_until


class TlsServer(SandboxedServer):
    def socket(self):
        return self.tls.wrap_socket(Server.socket(self), server_hostname="127.0.0.1")


def listeners_beyond_loopback(pid):
    """In the process's network namespace. The kernel writes addresses backwards, in hex."""
    rows = []
    for table in ("tcp", "tcp6"):
        path = Path(f"/proc/{pid}/net/{table}")
        rows += [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    addresses = [row[1].partition(":")[0] for row in rows if row[3] == "0A"]
    return [address for address in addresses if not address.endswith(("0100007F", "01000000"))]


def test_a_private_cluster_keeps_to_itself_and_ctrl_c_leaves_nothing(sandbox, tmp_path, tiny_llama):
    authority = trustme.CA()
    certificate = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    flags = ["-dp", 2, "--served-model-name", "tiny", "--memory-limit", "1GiB"]
    flags += ["--ssl-certfile", certificate, "--enable-sleep-mode"]
    with TlsServer(sandbox, tmp_path, tiny_llama, *flags) as server:
        server.tls = ssl.create_default_context()
        authority.configure_trust(server.tls)
        server.ready()
        command = psutil.Process(server.process.pid)
        assert server.complete().status == 200
        assert server.by_replica("ebbtide:memory_limit_bytes") == {"0": 1 << 29, "1": 1 << 29}

        [reporter] = processes_with("dashboard/dashboard.py", command)
        environment = reporter.environ()
        assert environment["HOME"] != sandbox.environment["HOME"]
        assert Path(environment["HOME"], "ray_bootstrap_config.yaml").exists()
        assert environment["RAY_AUTH_MODE"] == "token"
        homes = [engine.environ()["HOME"] for engine in engines_below(command)]
        assert homes == [sandbox.environment["HOME"]] * 2
        if sandbox.is_isolated:
            assert len(listeners_beyond_loopback(command.pid)) == 2  # Serve's, in each replica

        assert server.post("/sleep?level=0&mode=keep").status == 200
        server.start(**LONG | {"max_tokens": 900}, stream=True).getresponse()
        started = command.children(recursive=True)
        os.killpg(command.pid, signal.SIGINT)
        server.process.wait(60)
        wait_until(lambda: all(map(has_ended, started)), "every process to end")
        assert "Traceback" not in server.log
        assert not server.path.exists()
        assert not Path(environment["HOME"]).exists()


def test_a_hang_up_of_the_whole_group_drains_the_replicas(sandbox, tmp_path, tiny_llama):
    flags = ["--ray-address", "local", "--served-model-name", "tiny", "--memory-limit", "1GiB"]
    with SandboxedServer(sandbox, tmp_path, tiny_llama, *flags) as server:
        [engine] = engines_below(psutil.Process(server.ready().process.pid))
        response = server.start(**LONG | {"max_tokens": 900}, stream=True).getresponse()
        engine.suspend()
        os.killpg(server.process.pid, signal.SIGHUP)
        wait_until(lambda: "Got SIGHUP" in server.log)
        engine.resume()
        assert Reply.read(response).chunks[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0
