"""A server whose only model's files change while it is unloaded."""

import asyncio

import pytest

from ebbtide import (
    LLM,
    AsyncEngineArgs,
    AsyncLLMEngine,
    EngineDeadError,
    ModelLoadError,
    SamplingParams,
)
from tests.checkpoints import write_checkpoint
from tests.server.servers import Server, wait_until
from tests.weights.replacing import overwrite, write_unlike_model

PROMPT = "Hello, and what comes after it? " * 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def resting(folder, tmp_path_factory):
    flags = ("--served-model-name", "tiny", "--unload-after-idle", 0.1, "--num-threads", 1)
    logs = tmp_path_factory.mktemp("logs")
    with Server(logs, folder, *flags, "--enable-prompt-tokens-details") as server:
        yield server.ready()


def wait_until_unloaded(server):
    wait_until(lambda: not server.metric("ebbtide:model_memory_bytes", use="weights"))


def answer(server):
    """Returns the text, and whether a cached prefix was used."""
    reply = server.complete(prompt=PROMPT, max_tokens=8)
    assert reply.status == 200, reply.error
    cached = reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply.json["choices"][0]["text"], cached > 0


def fresh_answer(folder):
    with LLM(folder, num_threads=1) as llm:
        [output] = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
    return output.outputs[0].text


def test_a_replaced_file_is_served_without_the_old_prefixes(resting, folder, tmp_path):
    old, _ = answer(resting)
    wait_until_unloaded(resting)
    assert answer(resting) == (old, True)
    wait_until_unloaded(resting)
    overwrite(
        folder / "model.safetensors", write_checkpoint(tmp_path, seed=1) / "model.safetensors"
    )
    assert answer(resting) == (fresh_answer(tmp_path), False) != (old, False)


def test_health_fails_while_no_model_can_answer_and_recovers_by_itself(resting, folder):
    text, _ = answer(resting)
    wait_until_unloaded(resting)
    assert resting.get("/health").status == 200
    weights = folder / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-100])
    failed = resting.complete()
    assert failed.status == 503
    assert weights.name in failed.error["message"]
    assert resting.get("/health").status == 503
    assert str(folder) not in resting.get("/health").error["message"]
    weights.write_bytes(whole)
    wait_until(lambda: resting.get("/health").status == 200)
    assert answer(resting) == (text, True)


def test_another_shape_and_tokenizer_are_served_from_the_first_request(resting, folder):
    before = resting.post("/tokenize", {"prompt": PROMPT}).json["tokens"]
    wait_until_unloaded(resting)
    write_unlike_model(folder)
    assert answer(resting) == (fresh_answer(folder), False)
    assert resting.post("/tokenize", {"prompt": PROMPT}).json["tokens"] != before
    assert resting.get("/v1/models").json["data"][0]["max_model_len"] == 512


def test_a_half_copied_tokenizer_is_an_error_until_it_is_whole(resting, folder):
    text, _ = answer(resting)
    wait_until_unloaded(resting)
    whole = (folder / "tokenizer.json").read_bytes()
    (folder / "tokenizer.json").write_bytes(whole[:100])
    assert resting.complete().status == resting.get("/health").status == 503
    (folder / "tokenizer.json").write_bytes(whole)
    wait_until(lambda: resting.get("/health").status == 200)
    assert answer(resting)[0] == text


def test_the_async_engine_is_unhealthy_after_a_failed_wake_and_follows_new_files(tmp_path):
    async def scenario(engine):
        await engine.sleep(2)
        (tmp_path / "model.safetensors").unlink()
        await engine.check_health()
        with pytest.raises(ModelLoadError, match="has no weights"):
            await engine.wake_up()
        with pytest.raises(EngineDeadError, match="no model can answer"):
            await engine.check_health()
        write_unlike_model(tmp_path)
        await engine.wake_up()
        await engine.check_health()
        params = SamplingParams(temperature=0, max_tokens=8)
        return [output async for output in engine.generate(PROMPT, params, "id")][-1]

    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(write_checkpoint(tmp_path)))
    try:
        assert asyncio.run(scenario(engine)).outputs[0].text == fresh_answer(tmp_path)
    finally:
        engine.shutdown()
