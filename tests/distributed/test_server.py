"""`ebbtide serve` on several ranks."""

import contextlib
import time

import psutil

from tests.checkpoints import write_checkpoint
from tests.distributed.ranks import has_ended, rank_processes
from tests.server.servers import LONG, Server, wait_until

FLAGS = (
    "--dtype=bfloat16 --seed 42 --num-scheduler-steps 8 --multi-step-stream-outputs=False "
    "--disable-log-requests --gpu-memory-utilization 0.9 --max-num-seqs 256"
)


def tiny(folder, num_heads):
    heads = {"num_attention_heads": num_heads, "num_key_value_heads": 1}
    path = write_checkpoint(folder, hidden_size=48, max_position_embeddings=32_768, **heads)
    return path, "--served-model-name", "tiny"


def test_a_killed_rank_fails_the_open_requests_and_leaves_no_process(tmp_path):
    """Rank 0 is waiting for a third rank then, which is frozen and will never close a socket."""
    (temporary := tmp_path / "tmp").mkdir()
    arguments = [*tiny(tmp_path / "model", 3), *FLAGS.split(), "-tp", 3]
    with Server(tmp_path, *arguments, environment={"TMPDIR": str(temporary)}) as server:
        server.ready()
        assert (
            server.complete(max_tokens=20, ignore_eos=True).json["usage"]["completion_tokens"] == 20
        )
        frozen, killed = rank_processes(psutil.Process(server.process.pid))
        with contextlib.closing(server.start(**LONG, stream=True)) as stream:
            events = stream.getresponse()
            assert events.readline().startswith(b"data: ")
            frozen.suspend()
            killed.kill()
            killed_at = time.monotonic()
            assert b"rank 2 has ended: it was killed" in events.read()
        assert time.monotonic() - killed_at < 10
        assert server.process.wait(timeout=60) != 0
        wait_until(lambda: all(map(has_ended, [server.engine, frozen, killed])), "their end")
    assert not list(temporary.iterdir())


def test_no_rank_outlives_a_killed_server(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    arguments = [
        *tiny(tmp_path / "model", 2),
        "-tp",
        2,
        "--no-elastic-kv",
        "--memory-limit",
        "900MiB",
    ]
    with Server(tmp_path, *arguments, environment={"TMPDIR": str(temporary)}) as server:
        server.ready()
        assert server.complete().status == 200
        everyone = [parent := psutil.Process(server.process.pid), *parent.children(recursive=True)]
        held = sum(process.memory_full_info().pss for process in everyone)
        assert held < 900 << 20
        parent.kill()
        wait_until(lambda: all(map(has_ended, everyone)), "their end")
    assert not list(temporary.iterdir())
