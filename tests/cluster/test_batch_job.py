"""Batch jobs on Ray Data, and the stage in a user's pipeline. A local job is the reference."""

import asyncio
import json
import shutil
import subprocess

import pytest

from ebbtide import LLM, SamplingParams
from ebbtide.batch.lines import Answer
from ebbtide.cluster.jobs.feed import Feed
from ebbtide.lora.request import LoRARequest
from tests.adapters import write_adapter
from tests.batch import jobs
from tests.batch.jobs import read_lines, write_batch
from tests.cluster.sandbox import PATIENCE
from tests.cluster.servers import engines_below
from tests.server.servers import wait_until

LINES = [
    *jobs.mixed_lines(20),
    *jobs.one_of_each_kind("tuned ", model="tuned"),
    *[b"{broken"] * 130,  # more than the window holds, in chunks that have nothing to run
    # These last long enough for the job to be caught while it runs.
    *(jobs.completion(f"long {n}", max_tokens=600, ignore_eos=True) for n in range(8)),
]
ADAPTER = ("--enable-lora", "--lora-modules", "tuned=adapter")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("unbroken")
    write_adapter(folder / "adapter", tiny_llama)
    jobs.run(tiny_llama, write_batch(folder / "in", LINES), folder / "out", *ADAPTER, cwd=folder)
    return folder / "out"


def engines_of(cluster):
    return engines_below(cluster.keeper)


def test_ray_resumes_a_local_job_and_outlives_an_engine_and_a_worker(
    ray_cluster, tmp_path, tiny_llama, unbroken
):
    write_batch(tmp_path / "in", LINES, b"\xef\xbb\xbf", b"\r\n\r\n")
    (tmp_path / "model").symlink_to(tiny_llama)  # workers must find a relative path too
    shutil.copytree(unbroken.with_name("adapter"), tmp_path / "adapter")
    output, left = tmp_path / "out", 3
    kept = unbroken.read_bytes().splitlines(keepends=True)[:left]
    output.write_bytes(b"".join(kept) + b'{"id":')
    shutil.copy(f"{unbroken}.resume", tmp_path)
    on_ray = ("--ray-address", ray_cluster.address, "-dp", 2, "--max-inflight", 8)
    command = jobs.command("./model", "in", "out", *on_ray, *ADAPTER)
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True}
    options["environment"] = {"HF_TOKEN": "for every node", "EBBTIDE_API_KEY": "for none"}

    with ray_cluster.popen(*command, **options) as job:
        try:
            engine = wait_until(lambda: engines_of(ray_cluster), "an engine", PATIENCE)[0]
            worker = engine.parent()
            assert engine.environ()["HF_TOKEN"] == "for every node"
            assert "EBBTIDE_API_KEY" not in engine.environ()
            engine.kill()
            wait_until(lambda: set(worker.children()) - {engine}, "the worker's next engine")
            worker.kill()
            log = job.communicate(timeout=PATIENCE)[1]
        finally:
            job.kill()
    assert job.returncode == 0, log
    assert f"after {left} lines" in log
    assert output.read_bytes() == unbroken.read_bytes()
    wait_until(lambda: not engines_of(ray_cluster), "the job's engines to end")


def test_a_line_gets_the_adapter_that_it_names(unbroken, tiny_llama):
    bodies = {each["custom_id"]: each["response"] for each in read_lines(unbroken)}
    reply = bodies["tuned scores"]["body"]
    prompt, adapter = f"{jobs.OPENING}tuned scores", unbroken.with_name("adapter")
    with LLM(tiny_llama, enable_lora=True) as llm:
        params, request = SamplingParams(max_tokens=1, logprobs=1), LoRARequest("a", 1, adapter)
        outputs = llm.generate([prompt] * 2, params, lora_request=[request, None], use_tqdm=False)
    own, plain = (max(x.logprob for x in each.outputs[0].logprobs[0].values()) for each in outputs)
    best = max(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())
    assert reply["model"] == "tuned"
    assert best == pytest.approx(own, abs=1e-6) != plain


def test_a_reader_waits_for_its_chunk_and_gets_it_again_until_it_is_written():
    async def read():
        feed = Feed()
        readers = asyncio.gather(*map(feed.take, range(3)))
        await asyncio.sleep(0)
        for index in (2, 0, 1):
            await feed.offer(index, b"%d" % index)
        assert await readers == [[b"0"], [b"1"], [b"2"]]
        await feed.drop(1)
        await feed.drop(0)
        return await asyncio.gather(*map(feed.take, range(3)))

    assert asyncio.run(asyncio.wait_for(read(), 5)) == [[], [], [b"2"]]


def test_a_reply_without_choices_has_no_generated_text():
    from ebbtide.cluster.data import _generated_text

    line = json.dumps({"response": {"body": {"data": [{"embedding": [0.5]}]}}}).encode()
    assert _generated_text(Answer(line, None, 1)) is None


def test_the_stage_gives_a_pipelines_rows_the_same_lines(ray_cluster, tiny_llama, unbroken):
    requests = [*jobs.one_of_each_kind("late "), jobs.completion("bad10", n=0)]
    printed = ray_cluster.python(
        """
        import json, sys
        import ray
        from ebbtide.cluster.data import answer_requests

        requests = json.loads(sys.argv[2])
        as_text = [each | {"body": json.dumps(each["body"]), "mine": 7} for each in requests]
        # Their bodies differ in their keys, which Arrow makes up for with nulls.
        as_objects = [each | {"mine": 8} for each in requests if "prompts" not in each["custom_id"]]
        rows = ray.data.from_items(as_text, override_num_blocks=1).union(
            ray.data.from_items(as_objects, override_num_blocks=1)
        )
        rows = answer_requests(
            rows, sys.argv[1], served_model_name="tiny", num_threads=1, max_inflight=2
        )
        print(json.dumps(rows.take_all()))
        """,
        tiny_llama,
        json.dumps(requests),
    )
    rows = json.loads(printed.splitlines()[-1])
    assert len(rows) == 2 * len(requests) - 1
    expected = {line["custom_id"]: line for line in read_lines(unbroken)}
    for row in rows:
        line = expected[row["custom_id"]]
        assert json.loads(row["output"]) == line
        assert row["mine"] in (7, 8)
        assert row["error"] == (line["error"] and line["error"]["message"])
    texts = {row["custom_id"]: row["generated_text"] for row in rows}
    assert texts["late plain"] == expected["late plain"]["response"]["body"]["choices"][0]["text"]
    assert json.loads(texts["late json"])["city"] in ("Oslo", "Rome")
    assert texts["bad10"] is None
