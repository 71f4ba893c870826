"""`AsyncLLMEngine` streams what `LLM` returns, and cleans up after whoever stops listening."""

import argparse
import asyncio

import psutil
import pytest

from ebbtide import (
    LLM,
    AsyncEngineArgs,
    AsyncLLMEngine,
    EngineDeadError,
    InvalidRequestError,
    ModelLoadError,
    RequestOutputKind,
    SamplingParams,
)
from ebbtide.sampling_params import StructuredOutputsParams
from tests.server.servers import has_ended

ENDLESS = SamplingParams(max_tokens=30_000, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(long_llama):
    """Made outside any event loop, and used from a new one in each test."""
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=long_llama, max_num_seqs=4))
    yield engine
    engine.shutdown()


async def collect(stream):
    return [output async for output in stream]


def test_a_grammar_is_followed_or_refused(engine):
    def ask(regex):
        params = SamplingParams(structured_outputs=StructuredOutputsParams(regex=regex))
        return asyncio.run(collect(engine.generate("Hello", params, "id")))[-1].outputs[0].text

    assert ask("yes") == "yes"
    with pytest.raises(InvalidRequestError, match="the regex cannot be used"):
        ask("(")


def test_every_kind_of_output_adds_up_to_llms(engine, long_llama):
    fields = {"seed": 4, "max_tokens": 40, "logprobs": 1, "ignore_eos": True}
    with LLM(long_llama) as llm:
        [[expected]] = [
            o.outputs for o in llm.generate("Hello", SamplingParams(**fields), use_tqdm=False)
        ]

    async def ask_all():
        all_params = [SamplingParams(**fields, output_kind=kind) for kind in RequestOutputKind]
        streams = [engine.generate("Hello", params, "same id") for params in all_params]
        return await asyncio.gather(*map(collect, streams))

    cumulative, deltas, [final] = asyncio.run(ask_all())
    assert cumulative[-1].outputs == final.outputs == [expected]
    assert "".join(delta.outputs[0].text for delta in deltas) == expected.text
    assert [delta.finished for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    assert final.request_id == "same id"


def test_abort_ends_a_request_whether_or_not_it_has_started(engine):
    async def abort_two():
        running = engine.generate("Hello", ENDLESS, "running")
        await anext(running)
        fresh = asyncio.create_task(collect(engine.generate("Hello", ENDLESS, "fresh")))
        await asyncio.sleep(0)
        await engine.abort(["running", "fresh", "unknown"])
        return await collect(running), await fresh

    for outputs in asyncio.run(abort_two()):
        assert outputs[-1].outputs[0].finish_reason == "abort"
    assert engine.get_num_unfinished_requests() == 0


def test_cancelled_and_closed_streams_free_their_places(engine):
    async def fill_then_ask():
        streams = [engine.generate("Hello", ENDLESS, str(index)) for index in range(4)]
        for stream in streams:
            await anext(stream)
        readers = [asyncio.create_task(collect(stream)) for stream in streams[:2]]
        await asyncio.sleep(0)
        for reader in readers:
            reader.cancel()
        for stream in streams[2:]:
            await stream.aclose()
        await asyncio.wait(readers)
        # Waiting for open requests would take as long as they do, if any were still running.
        await engine.sleep(0, "wait")
        assert await engine.wake_up()
        return await collect(engine.generate("Hello", SamplingParams(n=4, ignore_eos=True), "next"))

    assert [len(choice.token_ids) for choice in asyncio.run(fill_then_ask())[-1].outputs] == [
        16
    ] * 4
    assert engine.get_num_unfinished_requests() == 0


def test_a_bad_request_raises_and_the_engine_goes_on(engine):
    async def ask():
        with pytest.raises(InvalidRequestError, match="out of range"):
            await anext(engine.generate({"prompt_token_ids": [300]}, SamplingParams(), "bad"))
        await engine.check_health()
        assert await engine.reset_prefix_cache()

    asyncio.run(ask())


def test_a_dead_engine_raises_in_open_and_later_requests(long_llama):
    async def ask():
        others = set(psutil.Process().children())
        engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(long_llama))
        [child] = set(psutil.Process().children()) - others
        stream = engine.generate("Hello", ENDLESS, "open")
        await anext(stream)
        child.kill()
        later = engine.generate("Hello", ENDLESS, "later")
        for attempt in (collect(stream), collect(later), engine.check_health()):
            with pytest.raises(EngineDeadError, match="SIGKILL"):
                await attempt
        assert engine.errored

    asyncio.run(ask())


def test_an_engine_that_is_dropped_or_fails_to_load_leaves_no_process(long_llama, tmp_path):
    others = set(psutil.Process().children())
    with pytest.raises(ModelLoadError, match=r"config\.json"):
        AsyncLLMEngine.from_engine_args(AsyncEngineArgs(tmp_path))
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(long_llama))
    [child] = set(psutil.Process().children()) - others
    del engine
    assert has_ended(child)


def test_engine_args_come_from_a_parser_of_ones_own():
    parser = AsyncEngineArgs.add_cli_args(argparse.ArgumentParser())
    args = AsyncEngineArgs.from_cli_args(
        parser.parse_args(["--model", "a/b", "--max-model-len", "2K"])
    )
    assert (args.model, args.max_model_len, args.block_size) == ("a/b", 2048, 16)


def test_a_parser_of_ones_own_keeps_its_flags_and_shows_the_engines(tiny_llama):
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=7)
    AsyncEngineArgs.add_cli_args(parser)
    parser.add_argument("--port", type=int)
    parser.add_argument("prompts", nargs="*")
    parser.set_defaults(model=str(tiny_llama))
    words = "Hello --port 1 --max-model-len 64 -tp 1 --no-enable-prefix-caching"
    args = parser.parse_args(words.split())
    assert (args.model, args.max_model_len, args.prompts) == (str(tiny_llama), 64, ["Hello"])
    engine_args = AsyncEngineArgs.from_cli_args(args)
    assert (engine_args.seed, engine_args.enable_prefix_caching) == (7, False)
    engine = AsyncLLMEngine.from_engine_args(engine_args)
    engine.shutdown()
    assert engine.max_model_len == 64
