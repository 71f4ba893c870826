"""`ebbtide bench serve` against Ebbtide's own server."""

import json

import pytest

from ebbtide.cli import main
from tests.server.servers import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory, smol_135m):
    flags = ("--served-model-name", "smol", "--max-model-len", 256, "--api-key", "sesame")
    flags += ("--speculative-config.adaptive", "false")
    with Server(tmp_path_factory.mktemp("server"), smol_135m, *flags) as server:
        server.headers = {"Authorization": "Bearer sesame"}
        yield server.ready()


@pytest.fixture
def bench(server, tmp_path):
    def run(flags):
        path = tmp_path / "result.json"
        words = f"bench serve --port {server.port} --api-key sesame --result-filename {path}"
        assert main(f"{words} {flags}".split()) == 0
        return json.loads(path.read_text())

    return run


@pytest.mark.parametrize("flags", ["--stream", "--no-stream"])
def test_server_sees_exactly_the_lengths_that_were_asked_for(bench, flags):
    result = bench(f"--num-prompts 3 --random-input-len 11 --random-output-len 4 {flags}")
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (33, 12)
    assert result["server"]["info"]["models"]["smol"]["max_model_len"] == 256
    assert "sesame" not in json.dumps(result)


def test_replayed_trace_hits_the_prefix_cache_and_counts_what_is_too_long(bench, tmp_path):
    shape = {"timestamp": 0, "input_length": 1280, "output_length": 32}
    records = [shape | {"hash_ids": ids} for ids in ([0, 1, 2], [0, 1, 3], [0, 4, 5])]
    records.append(shape | {"input_length": 10_000, "hash_ids": [6]})
    path = tmp_path / "trace.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    flags = f"--dataset-name mooncake --dataset-path {path} --length-scale {16 / 512}"
    result = bench(f"{flags} --max-concurrency 1")
    assert (result["completed"], result["failed"], result["total_cached_tokens"]) == (3, 1, 32 + 16)


def test_acceptance_is_that_of_the_run_alone(bench, tmp_path):
    path = tmp_path / "sharegpt.json"
    turns = [{"from": "human", "value": "red green blue " * 8 + "red"}]
    turns.append({"from": "gpt", "value": "green blue red green blue"})
    path.write_text(json.dumps([{"conversations": turns}]))
    flags = f"--dataset-name sharegpt --dataset-path {path} --num-prompts 1 --output-len 6"
    for _ in range(2):
        result = bench(f"{flags} --temperature 0")
        assert (result["spec_decode_num_drafts"], result["spec_decode_accepted_tokens"]) == (1, 4)


def test_second_turn_of_a_chat_reuses_the_first(bench, tmp_path):
    path = tmp_path / "questions.jsonl"
    path.write_text('{"turns": ["Name a colour.", "And another?"]}')
    result = bench(f"--workload chat --dataset-path {path} --system-prompt-len 32 --output-len 3")
    assert (result["completed"], result["total_output_tokens"]) == (2, 6)
    assert result["total_cached_tokens"] >= 32
