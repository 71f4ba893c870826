"""`ebbtide bench memory` measures real servers, and shows the difference that it is for."""

import json

import pytest

from ebbtide.cli import main
from ebbtide.types.sizes import MIB
from tests.engine.hosting import write_kv_heavy_model


def test_a_static_cache_is_resident_all_the_time_and_an_elastic_one_is_not(tmp_path):
    pytest.importorskip("matplotlib")
    model = write_kv_heavy_model(tmp_path / "model")
    trace, plot, saved = tmp_path / "trace.csv", tmp_path / "plot.png", tmp_path / "result.json"
    rows = "".join(f"2023-11-16 18:15:4{second},40,4\n" for second in range(6))
    trace.write_text(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{rows}")
    flags = [
        "--time-scale",
        "0.01",
        "--pause",
        "0.1",
        "--kv-cache-memory-bytes",
        "256MiB",
        "--num-threads",
        "1",
    ]
    files = ["--trace", trace, "--plot", plot, "--output-json", saved]
    assert main(["bench", "memory", *map(str, [model, *flags, *files])]) == 0
    elastic, static = json.loads(saved.read_text())["runs"].values()
    assert (elastic["completed"], static["completed"]) == (6, 6)
    assert static["before_bytes"] - elastic["peak_bytes"] > 150 * MIB
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--plot memory.gif", "must end in"),
        ("--time-scale 2", "without --trace"),
        ("--no-elastic-kv", "sets elastic_kv itself"),
        ("--memory-limit 10MiB", "does not fit"),
    ],
)
def test_what_cannot_be_run_gets_one_line(tiny_llama, capsys, flags, cause):
    assert main(["bench", "memory", str(tiny_llama), *flags.split()]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
