"""`ebbtide bench serve` from the command line, against a scripted server."""

import json
import signal
import subprocess
import sys
import threading

import pytest

from ebbtide.cli import main

SMALL = "--num-prompts 5 --random-input-len 12 --random-output-len 3"
VLLM_KEYS = {
    *("duration", "completed", "failed", "total_input_tokens", "total_output_tokens"),
    *("request_throughput", "output_throughput", "total_token_throughput"),
    *(
        f"{statistic}_{name}_ms"
        for statistic in ("mean", "median", "std", "p99")
        for name in ("ttft", "tpot", "itl", "e2el")
    ),
}


@pytest.fixture
def bench(mock, tmp_path):
    def run(flags, status=0):
        path = tmp_path / "out" / "result.json"
        words = ["bench", "serve", "--base-url", mock.url, "--result-filename", str(path)]
        assert main(words + flags.split()) == status
        return json.loads(path.read_text()) if path.exists() else None

    return run


def test_result_has_vllms_keys_the_servers_settings_and_the_machine(bench, mock):
    mock.pages["/version"] = {"version": "9.9"}
    mock.pages["/server_info"] = {"settings": {"max_num_seqs": 7}}
    mock.pages["/metrics"] = b'vllm:cache_config_info{block_size="16"} 1.0\n'
    result = bench(f"{SMALL} --goodput e2el:1e8 --metadata tag=nightly completed=0")
    assert all(isinstance(result[key], int | float) for key in VLLM_KEYS)
    assert (result["completed"], result["failed"]) == (5, 0)
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (60, 15)
    assert result["request_goodput"] == result["request_throughput"]
    assert (result["format_version"], result["model_id"], result["tag"]) == (1, "mock", "nightly")
    assert result["server"]["version"] == "9.9"
    assert result["server"]["info"] == {"settings": {"max_num_seqs": 7}}
    assert result["server"]["cache_config"] == {"block_size": "16"}
    assert result["machine"]["cores"] >= 1


def test_failures_are_counted_shown_and_saved(bench, mock, capsys):
    full = {"error": {"message": "Full."}}
    mock.script = lambda h, body, number: h.send_whole(429, full) if number % 2 else h.answer(body)
    result = bench(f"{SMALL} --save-detailed --max-concurrency 1")
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (3, 2, 9)
    assert result["errors"] == ["", "HTTP 429: Full.", "", "HTTP 429: Full.", ""]
    assert "2  HTTP 429: Full." in capsys.readouterr().out


def test_run_in_which_everything_failed_is_saved_and_is_an_error(bench, mock):
    mock.script = lambda handler, body, number: handler.send_whole(500, b"")
    result = bench(SMALL, status=1)
    assert (result["failed"], result["mean_e2el_ms"]) == (5, None)


def test_without_a_stream_no_token_latency_is_made_up(bench, mock):
    result = bench(f"{SMALL} --no-stream")
    assert not any(body["stream"] or "stream_options" in body for body in mock.bodies)
    assert (result["mean_ttft_ms"], result["mean_tpot_ms"], result["mean_itl_ms"]) == (None,) * 3
    assert result["total_output_tokens"] == 15


def test_server_without_usage_has_its_chunks_counted(bench, mock, caplog):
    mock.script = lambda handler, body, number: handler.answer(body, usage=False)
    result = bench(SMALL)
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (60, 15)
    assert "estimates" in caplog.text


def test_secrets_are_sent_and_never_saved(bench, mock, monkeypatch, capsys):
    mock.api_key = "sesame"
    assert bench(SMALL, status=2) is None
    assert "--api-key" in capsys.readouterr().err
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    result = bench(f"{SMALL} --api-key sesame --header X-Team=hidden")
    assert mock.headers[0]["x-team"] == "hidden"
    assert "sesame" not in json.dumps(result)
    assert "hidden" not in json.dumps(result)


def test_secrets_in_the_body_the_route_and_a_servers_error_are_not_saved(bench, mock, capsys):
    def quote_everything(handler, body, number):
        handler.send_whole(400, f"{handler.headers['authorization']} {body['cache_salt']}".encode())

    mock.script = quote_everything
    flags = '--extra-body {"cache_salt":"s3cr1","priority":2} --api-key s3cr2 --save-detailed'
    result = bench(f"{SMALL} {flags} --endpoint /v1/completions?k=s3cr3 --metadata token=s3cr4", 1)
    assert mock.bodies[0]["cache_salt"] == "s3cr1"
    assert result["failures"] == {"HTTP 400: Bearer (hidden) (hidden)": 5}
    assert result["arguments"]["extra_body"]["priority"] == 2
    assert "s3cr" not in json.dumps(result) + "".join(capsys.readouterr())


def test_a_result_is_as_private_as_its_data_set(bench, tmp_path):
    path = tmp_path / "questions.jsonl"
    path.write_text(json.dumps({"turns": ["Hello", "And?"]}))
    path.chmod(0o600)
    bench(f"--dataset-name mt-bench --dataset-path {path} --num-prompts 1")
    assert (tmp_path / "out/result.json").stat().st_mode & 0o777 == 0o600
    words = ["--dataset-name", "mt-bench", "--dataset-path", path, "--result-filename", path]
    bench(" ".join(map(str, words)), status=2)
    assert json.loads(path.read_text()) == {"turns": ["Hello", "And?"]}


def test_request_holds_what_was_asked_for_and_no_more(bench, mock):
    bench(f'{SMALL} --model other --no-ignore-eos --top-p 0.5 --extra-body {{"priority":2}}')
    assert {key: value for key, value in mock.bodies[0].items() if key != "prompt"} == {
        "model": "other",
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": 3,
        "top_p": 0.5,
        "priority": 2,
    }


def test_chat_workload_is_two_turns_after_one_system_prompt(bench, mock, tmp_path):
    path = tmp_path / "questions.jsonl"
    path.write_text('{"turns": ["A?", "B?"]}\n{"turns": ["C?", "D?"]}\n')
    result = bench(f"--workload chat --dataset-path {path}")
    assert (result["completed"], result["max_concurrency"]) == (4, 8)
    assert sorted(len(body["messages"]) for body in mock.bodies) == [2, 2, 4, 4]
    assert len({body["messages"][0]["content"] for body in mock.bodies}) == 1
    settings = {
        (b["max_completion_tokens"], b["temperature"], b["ignore_eos"]) for b in mock.bodies
    }
    assert settings == {(128, 0, True)}


def test_trace_is_replayed_at_its_scale(bench, mock, tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,400,40\n1000,9000,20\n")
    bench(f"--dataset-name azure --dataset-path {path} --time-scale 1e-5 --length-scale 0.1")
    sent = sorted((len(body["prompt"].split()), body["max_tokens"]) for body in mock.bodies)
    assert sent == [(40, 4), (900, 2)]


def test_flags_that_vllm_passes_over_get_a_notice_and_change_nothing(bench, mock, tmp_path, caplog):
    path = tmp_path / "sharegpt.json"
    turns = [{"from": "human", "value": "word " * 8}, {"from": "gpt", "value": "word" * 9}]
    path.write_text(json.dumps([{"conversations": turns}]))
    idle = "--burstiness 0.5 --port 1 --random-output-len 3 --tokenizer-mode slow"
    flags = f"--dataset-name sharegpt --dataset-path {path} --num-prompts 1 --request-rate inf"
    assert bench(f"{flags} {idle}")["total_output_tokens"] == 9
    assert all(f"{flag} has no effect" in caplog.text for flag in idle.split()[::2])
    assert bench(f"{flags} --sharegpt-output-len 2")["total_output_tokens"] == 2


@pytest.mark.parametrize("endpoint", ["/completions", "/v1/completions"])
def test_endpoint_may_follow_a_base_url_that_ends_in_v1(bench, mock, endpoint):
    bench(f"{SMALL} --base-url {mock.url}/v1 --endpoint {endpoint}")
    assert set(mock.paths) == {"/v1/completions"}


def test_warm_up_and_profiling_stay_out_of_the_result(bench, mock):
    assert bench(f"{SMALL} --num-warmups 2 --profile")["completed"] == 5
    completion = ["/v1/completions"]
    assert mock.paths == [*completion * 2, "/start_profile", *completion * 5, "/stop_profile"]
    assert len({body["prompt"] for body in mock.bodies if body}) == 7


def test_servers_model_name_cannot_steer_the_result_file(mock, tmp_path):
    mock.pages["/v1/models"] = {"data": [{"id": "../../up\\and away"}]}
    flags = f"bench serve --base-url {mock.url} {SMALL} --result-dir {tmp_path}"
    assert main([*flags.split(), "--skip-tokenizer-init"]) == 0
    (saved,) = tmp_path.iterdir()
    assert saved.name.startswith("openai-infqps-up_and_away-")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-prompts 0", "--num-prompts: must be a whole number"),
        ("--request-rate nan", "--request-rate: must be a number"),
        ("--time-scale 2", "--time-scale does nothing"),
        ("--dataset-name sharegpt", "needs --dataset-path"),
        ("--dataset-name azure --dataset-path missing.csv", "missing.csv"),
        ("--workload chat --dataset-name azure", "uses the mt-bench data set"),
        ("--goodput speed:5", "ttft:MS"),
        ("--no-stream --goodput ttft:5", "needs a stream"),
        ("--result-filename .", "cannot write the result"),
    ],
)
def test_mistake_is_one_line_and_sends_no_load(bench, mock, capsys, flags, message):
    bench(flags, status=2)
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert mock.bodies == []


def test_ctrl_c_ends_a_run_whose_requests_are_open(mock):
    asked = threading.Event()
    mock.script = lambda handler, body, number: asked.set()
    command = [sys.executable, "-m", "ebbtide", "bench", "serve", "--base-url", mock.url]
    with subprocess.Popen(command + SMALL.split(), stderr=subprocess.PIPE, text=True) as process:
        assert asked.wait(60)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode in (130, -signal.SIGINT)
    assert "Traceback" not in errors


def test_sweep_repeats_every_rate_with_a_salt_of_its_own(bench, mock, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "sweep.png"
    sweep = bench(f"{SMALL} --sweep-rates inf 400 --repeats 2 --plot {plot}")["sweep"]
    assert [point["request_rate"] for point in sweep] == [400, "inf"]
    assert [[run["completed"] for run in point["repeats"]] for point in sweep] == [[5, 5]] * 2
    assert len({body["cache_salt"] for body in mock.bodies}) == 4
    assert len({body["prompt"] for body in mock.bodies}) == 5
    assert plot.read_bytes().startswith(b"\x89PNG")
    saved = str(tmp_path / "out" / "result.json")
    assert main(["bench", "compare", saved, saved]) == 0
    assert "rate 400" in capsys.readouterr().out


def test_salt_can_be_left_out(bench, mock):
    bench(f'{SMALL} --repeats 2 --extra-body {{"cache_salt":null}}')
    assert not any("cache_salt" in body for body in mock.bodies)
