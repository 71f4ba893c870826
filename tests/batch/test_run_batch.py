"""`ebbtide run-batch` with a real engine, in a process of its own."""

import asyncio
import contextlib
import http.server
import json
import os
import re
import resource
import signal
import subprocess
import threading
import urllib.request
from datetime import datetime

import psutil
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from ebbtide.batch import transfer
from ebbtide.batch.lines import checked_request
from ebbtide.batch.responder import Responder
from ebbtide.batch.settings import settings_from_keywords
from ebbtide.cli import main
from ebbtide.types.errors import EbbtideError
from tests.batch import jobs
from tests.batch.jobs import chat, completion, read_lines, write_batch
from tests.server.servers import PATIENCE, Server, has_ended, wait_until

LINES = jobs.mixed_lines(300)
SLOWLY = ("--max-inflight", 2)  # so that a job can be caught while it runs


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("unbroken")
    jobs.run(tiny_llama, write_batch(folder / "in", LINES), folder / "out")
    return folder / "out"


@pytest.fixture
def start(tmp_path, tiny_llama):
    """Starts the job of LINES, from a file as Windows saves it. It logs to `log`."""
    source = write_batch(tmp_path / "in", LINES, b"\xef\xbb\xbf", b"\r\n\r\n")
    with contextlib.ExitStack() as stack:

        def start(*flags, **options):
            command = jobs.command(tiny_llama, source, tmp_path / "out", *flags)
            with (tmp_path / "log").open("wb") as log:
                process = subprocess.Popen(command, stderr=log, start_new_session=True, **options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def test_each_request_gets_one_line_in_order_that_openais_client_reads(unbroken):
    lines = read_lines(unbroken)
    wanted = [json.loads(line)["custom_id"] if line != b"{broken" else None for line in LINES]
    assert [line["custom_id"] for line in lines] == wanted
    assert len({line["id"] for line in lines}) == len(lines)
    for line in lines:
        response = line["response"]
        if line["error"] is None:
            assert response["status_code"] == 200
            shape = (
                Completion if response["body"]["object"] == "text_completion" else ChatCompletion
            )
            shape.model_validate(response["body"])
        else:
            assert response["status_code"] == 400
            assert line["error"]["message"] == response["body"]["error"]["message"]
    assert sum(line["error"] is not None for line in lines) == 3 * 6


def test_responses_are_the_same_in_any_order_and_none_is_stored(tmp_path, tiny_llama):
    tool = {"type": "function", **jobs.TOOLS[0]["function"]}
    requests = [
        jobs.response("text", top_logprobs=2),
        jobs.response("call", tools=[tool], tool_choice=tool, max_output_tokens=200),
        jobs.response("follows", previous_response_id="resp_1"),
        jobs.response("streams", stream=True),
    ]
    for name, ordered in (("first", requests), ("second", requests[::-1])):
        jobs.run(tiny_llama, write_batch(tmp_path / f"{name}.in", ordered), tmp_path / name)
    lines = read_lines(tmp_path / "first")
    assert lines == read_lines(tmp_path / "second")[::-1]
    text, call, *refused = (line["response"]["body"] for line in lines)
    assert Response.model_validate(text).output_text
    assert json.loads(Response.model_validate(call).output[0].arguments).keys() == {"city"}
    assert not text["store"]
    assert [each["error"]["param"] for each in refused] == ["previous_response_id", "stream"]


def test_however_it_is_stopped_a_job_resumes_to_an_unbroken_ones_lines(start, tmp_path, unbroken):
    output, log = tmp_path / "out", tmp_path / "log"
    size = unbroken.stat().st_size // 8
    disk_fills = start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)))
    assert disk_fills.wait(PATIENCE) == 1
    assert re.search(r"error: cannot write to .*out: File too large.*resume\.\n$", log.read_text())

    for flags in [(), ("--block-size", 32), ("--no-enable-prefix-caching",)]:
        jobs.kill_at(start(*SLOWLY, *flags), output, jobs.count_lines(output) + 10)
        with output.open("ab") as file:
            file.write(b'{"id":"batch_req_')

    job = start(*SLOWLY, "--enable-metrics", "--port", 0)
    jobs.wait_for_lines(job, output, jobs.count_lines(output) + 10)
    engine = psutil.Process(job.pid).children()[0]
    engine.suspend()
    url = re.search(r"Metrics are at (http://127.0.0.1:\d+/metrics)", log.read_text())[1]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        metrics = reply.read().decode()
    assert re.search(r'vllm:request_success_total{[^}]*"length"[^}]*} [1-9]', metrics)
    engine.kill()
    assert job.wait(PATIENCE) == 1
    assert re.search(r"error: the engine has died.*resume\.\n$", log.read_text())

    job = start(*SLOWLY)
    jobs.wait_for_lines(job, output, jobs.count_lines(output) + 10)
    children = psutil.Process(job.pid).children()
    job.send_signal(signal.SIGINT)
    assert job.wait(PATIENCE) == 130
    assert "Traceback" not in log.read_text()
    wait_until(lambda: all(map(has_ended, children)))

    left = jobs.count_lines(output)
    assert start("--max-num-seqs", 7).wait(PATIENCE) == 0
    assert f"after {left} lines" in log.read_text()
    assert output.read_bytes() == unbroken.read_bytes()


def test_a_frozen_engine_ends_the_job(start, tmp_path):
    job = start(*SLOWLY, "--stall-timeout", 1)
    jobs.wait_for_lines(job, tmp_path / "out", 1)
    engine = psutil.Process(job.pid).children()[0]
    engine.suspend()
    assert job.wait(PATIENCE) == 1
    assert re.search(r"no progress.*--stall-timeout.*resume\.\n$", (tmp_path / "log").read_text())
    assert has_ended(engine)


def comparable(body):
    """Without what a server draws by chance, or reads off its clock and its cache."""
    body = json.loads(re.sub(r'"call_[0-9a-f]{24}"', '"call"', json.dumps(body)))
    body.get("usage", {}).pop("prompt_tokens_details", None)
    return {name: value for name, value in body.items() if name not in ("id", "created")}


def test_replies_and_refusals_are_the_servers(tmp_path, tiny_llama):
    requests = [
        *jobs.one_of_each_kind(seed=5),
        completion("other model", model="absent"),
        completion("long", prompt=[5] * 2000),
        chat("no messages", messages="hello"),
        chat("bad schema", structured_outputs={"regex": "("}),
        completion("not an object") | {"body": [1]},
    ]
    flags = ("--response-role", "bot", "--return-tokens-as-token-ids")
    with Server(tmp_path, tiny_llama, "--served-model-name", "tiny", *flags) as server:
        jobs.run(tiny_llama, write_batch(tmp_path / "in", requests), tmp_path / "out", *flags)
        server.ready()
        replies = [server.post(each["url"], json.dumps(each["body"]).encode()) for each in requests]
    responses = [line["response"] for line in read_lines(tmp_path / "out")]
    assert [each["status_code"] for each in responses] == [200] * 7 + [404] + [400] * 4
    assert [comparable(each["body"]) for each in responses] == [
        comparable(reply.json) for reply in replies
    ]
    calls = [choice["message"]["tool_calls"] for choice in responses[5]["body"]["choices"]]
    assert calls[0][0]["id"] != calls[1][0]["id"]


def test_a_line_draws_from_the_seed_and_its_custom_id_alone(tiny_llama, unbroken):
    def texts(requests, *flags):
        piped = b"\n".join(map(jobs.encoded, requests))
        printed = jobs.run(tiny_llama, "-", "-", *flags, input=piped).stdout
        bodies = [json.loads(line)["response"]["body"] for line in printed.splitlines()]
        return [body.get("choices", body) for body in bodies]

    prompt = completion("late plain")["body"]["prompt"]
    requests = [
        completion("late plain"),
        completion("twin", prompt=prompt),
        completion("own seed", prompt=prompt, seed=3),
        completion("same seed", prompt=prompt, seed=3),
        completion("streamed", stream=True),
        jobs.encoded(completion("latin", prompt="é")).replace("é".encode(), b"\xe9"),
    ]
    moved, twin, seeded, same_seed, streamed, latin = texts(requests)
    [in_place] = [line for line in read_lines(unbroken) if line["custom_id"] == "late plain"]
    assert moved == in_place["response"]["body"]["choices"] != twin
    assert seeded == same_seed
    assert streamed["error"]["param"] == "stream"
    assert "not valid UTF-8" in latin["error"]["message"]
    reseeded, _, still_seeded, *_ = texts(requests, "--seed", 1)
    assert (reseeded != moved, still_seeded) == (True, seeded)


def test_a_template_that_tells_the_date_tells_the_jobs_first(tmp_path, tiny_llama):
    source = write_batch(tmp_path / "in", [chat(name, return_token_ids=True) for name in "ab"])
    words = (tiny_llama, source, tmp_path / "out", "--chat-template", "{{ strftime_now('%S%f') }}")
    jobs.run(*words)
    whole = (tmp_path / "out").read_bytes()
    assert b"prompt_token_ids" in whole
    (tmp_path / "out").write_bytes(whole[:-1])
    jobs.run(*words)
    assert (tmp_path / "out").read_bytes() == whole


def test_more_than_the_queue_and_the_memory_hold_only_waits(tmp_path, tiny_llama):
    slow = completion("slow", prompt=[5], max_tokens=1000, ignore_eos=True)
    wide = [completion(f"wide {n}", prompt=[5], n=1024, max_tokens=1) for n in range(6)]
    scored = [completion(f"scored {n}", max_tokens=900, logprobs=20, stop="e") for n in range(30)]
    source = write_batch(tmp_path / "in", [slow, *wide, *scored])
    jobs.run(tiny_llama, source, tmp_path / "out", "--memory-limit", "400MiB")
    assert [line["error"] for line in read_lines(tmp_path / "out")] == [None] * 37


def test_a_long_line_is_written_piece_by_piece_and_the_servers_queue_is_no_bound(tiny_llama):
    body = {"prompt": [5] * 900, "n": 40, "max_tokens": 1, "echo": True, "logprobs": 5}
    requests = [
        checked_request(name, "POST", "/v1/completions", json.dumps(body).encode()) for name in "ab"
    ]
    settings = settings_from_keywords({"model": tiny_llama, "max_num_queued_reqs": 1})
    lines = []
    with contextlib.closing(Responder(settings, datetime.now(), None)) as responder:
        asyncio.run(
            responder.answer_in_order(requests, lambda one, rest: lines.append([one.line, *rest]))
        )
    for name, pieces in zip("ab", lines, strict=True):
        line = json.loads(b"".join(pieces))
        assert (line["custom_id"], len(line["response"]["body"]["choices"])) == (name, 40)
        assert max(map(len, pieces)) < 70_000 < 1_000_000 < sum(map(len, pieces))


def test_one_engine_whose_ranks_are_on_ray_runs_here(
    tmp_path, tiny_llama, monkeypatch, capsys, caplog
):
    def answer_locally(*_):
        raise EbbtideError(f"the ranks go to {os.environ['RAY_ADDRESS']}")

    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr("ebbtide.batch.local.answer_locally", answer_locally)
    flags = ("-tp", 2, "--distributed-executor-backend", "ray", "--ray-address", "127.0.0.1:9")
    source = write_batch(tmp_path / "in", LINES[:1])
    words = jobs.command(tiny_llama, source, tmp_path / "out", *flags, "-dpl", 2)
    assert main(words[words.index("run-batch") :]) == 1
    assert "the ranks go to 127.0.0.1:9" in capsys.readouterr().err
    assert "--data-parallel-size-local has no effect" in caplog.text


class Bucket(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, b"\n".join(LINES[:3])) if self.path == "/in" else self.answer(404)

    def do_PUT(self):
        self.server.received = self.rfile.read(int(self.headers["content-length"]))
        self.answer(self.server.statuses.pop(0))

    def answer(self, status, body=b""):
        self.send_response(status)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *words):
        pass


def test_urls_are_read_and_written_and_a_failed_upload_loses_nothing(
    tmp_path, tiny_llama, unbroken, monkeypatch, capfd
):
    def run(source, output):
        words = jobs.command(tiny_llama, url + source, url + output, "--output-tmp-dir", tmp_path)
        return main(words[words.index("run-batch") :]), capfd.readouterr().err

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(transfer, "RETRY_SECONDS", (0,))
    with http.server.HTTPServer(("127.0.0.1", 0), Bucket) as bucket:
        threading.Thread(target=bucket.serve_forever, args=(0.01,), daemon=True).start()
        url, bucket.statuses = f"http://127.0.0.1:{bucket.server_port}", [403, 503, 200]
        assert run("/absent?key=secret", "/out") == (
            1,
            f"ebbtide: error: cannot download {url}/absent: status 404.\n",
        )
        failed = subprocess.run(
            jobs.command(
                tiny_llama, url + "/in", url + "/out?key=secret", "--output-tmp-dir", tmp_path
            ),
            capture_output=True,
            text=True,
        )
        assert failed.returncode == 1
        assert f"cannot upload to {url}/out: status 403. The output is in" in failed.stderr
        assert "secret" not in failed.stderr
        monkeypatch.setattr("ebbtide.batch.local.Responder", None)  # nothing is answered twice
        assert run("/in", "/out?key=renewed")[0] == 0
        bucket.shutdown()
    assert bucket.received == b"".join(unbroken.read_bytes().splitlines(keepends=True)[:3])
    assert (bucket.statuses, list(tmp_path.iterdir())) == ([], [])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-i", "absent"], "cannot read the input absent: No such file"),
        (["-i", "."], "cannot read the input .: Is a directory"),
        (["-o", "absent/out"], "cannot write to absent/out: No such file"),
        (["-o", "."], "cannot write to .: Is a directory"),
        (["-o", "./in"], "in is read, and would be overwritten"),
        (["--max-inflight", "0"], "--max-inflight must be from 1"),
        (["--output-tmp-dir", "absent"], "is not a folder"),
    ],
)
def test_a_wrong_flag_is_told_in_one_line(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    write_batch(tmp_path / "in", LINES[:1])
    assert main(["run-batch", "-i", "in", "-o", "out", "--model", "./never-loaded", *flags]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
