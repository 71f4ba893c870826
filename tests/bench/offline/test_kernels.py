"""`ebbtide bench limits` and `ebbtide bench kernels`, on a small buffer and a tiny model."""

import json

import pytest

from ebbtide.bench.offline import kernels, limits
from ebbtide.cli.commands import run_command
from tests.checkpoints import write_checkpoint
from tests.gguf_files import Type, convert


@pytest.fixture(autouse=True)
def quick_probes(monkeypatch):
    monkeypatch.setattr(limits, "_BUFFER_BYTES", 8 << 20)
    monkeypatch.setattr(limits, "_ROUNDS", 1000)


def test_the_limits_are_printed_and_saved(tmp_path, capsys):
    path = tmp_path / "limits.json"
    assert run_command(["bench", "limits", "--num-threads", "3", "--output-json", str(path)]) == 0
    saved = json.loads(path.read_text())
    assert saved["num_threads"] == 3
    assert min(saved["bandwidth"], saved["flops"], saved["int8_ops"]) > 0
    assert f"{saved['bandwidth'] / 1e9:.1f} GB/s" in capsys.readouterr().out


def test_each_kernel_is_timed_in_each_step(tiny_llama, tmp_path, capsys):
    path = tmp_path / "kernels.json"
    flags = ["--decode", "1", "5", "--prefill", "40", "--sample", "--output-json", str(path)]
    assert run_command(["bench", "kernels", str(tiny_llama), *flags]) == 0
    seconds = json.loads(path.read_text())["seconds"]
    assert list(seconds) == ["decode 1", "decode 5", "prefill 40"]
    for by_kind in seconds.values():
        assert {"linear", "attention", "norm", "output head", "sampling"} <= by_kind.keys()
    assert "prefill 40" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "body_bits", "head_bits", "kv_bits"),
    [
        ("", 16, 16, 16),
        ("-q int8 --kv-cache-dtype int8", 8, 8, 8.25),
        ("-q int4", 5, 5.5, 16),
        ("gguf", 4.5, 4.5, 16),
    ],
)
def test_the_limits_are_the_formats(tmp_path, monkeypatch, flags, body_bits, head_bits, kv_bits):
    machine = limits.Limits(bandwidth=1.0, flops=10.0, int8_ops=30.0, int4_ops=45.0)
    monkeypatch.setattr(kernels, "measure_limits", lambda _: machine)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 4}
    model = write_checkpoint(tmp_path, vocab_size=320, **sizes)
    if flags == "gguf":
        model, flags = convert(write_checkpoint(tmp_path, **sizes), tmp_path / "m", Type.Q4_0), ""
    path = tmp_path / "kernels.json"
    flags += f" --decode 1 --context 99 --prefill 100 --repeats 1 --output-json {path}"
    assert run_command(["bench", "kernels", str(model), *flags.split()]) == 0
    decode, prefill = json.loads(path.read_text())["least_seconds"].values()
    matrix = 256 * 256  # a layer has seven, and in the last one only Q, K and V see every row
    assert decode["products"] == pytest.approx(14 * matrix * body_bits / 8, rel=0.04)
    assert decode["output head"] == pytest.approx(320 * 256 * head_bits / 8, rel=0.04)
    assert decode["attention"] == pytest.approx(2 * 100 * 512 * kv_bits / 8)
    rate = {16: machine.flops, 8: machine.int8_ops}.get(body_bits, machine.int4_ops)
    assert prefill["products"] == pytest.approx(2 * (100 * 10 + 4) * matrix / rate)


def test_a_step_past_the_context_is_refused(tiny_llama, capsys):
    assert run_command(["bench", "kernels", str(tiny_llama), "--prefill", "1025"]) == 2
    assert "Lower --prefill" in capsys.readouterr().err
