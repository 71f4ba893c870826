"""`LLM` and `AsyncLLMEngine` embed, classify and score, in vLLM's shapes."""

import asyncio
import contextlib

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from ebbtide import (
    LLM,
    AsyncEngineArgs,
    AsyncLLMEngine,
    EmbeddingRequestOutput,
    InvalidRequestError,
    PoolingParams,
    SamplingParams,
)
from ebbtide.cli import main
from tests.pooling_models import LONGEST, WIDTH

TEXTS = ["The tide is out.", "Figs", "Boats lie on the mud at noon, ebb or no ebb.", ""]
QUIET = {"use_tqdm": False}


@pytest.fixture(scope="module")
def embedder(tiny_embedder):
    with LLM(tiny_embedder) as llm:
        yield llm


def vectors(outputs):
    return [output.outputs.embedding for output in outputs]


def logits_of(folder, kind, *texts):
    encoding = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(*texts)
    ids, types = torch.tensor([encoding.ids]), torch.tensor([encoding.type_ids])
    with torch.no_grad():
        return encoding.ids, kind.from_pretrained(folder)(ids, token_type_ids=types)[0][0]


def test_each_form_of_a_prompt_gets_transformers_vector(embedder, tiny_embedder):
    ids, hidden = logits_of(tiny_embedder, transformers.BertModel, TEXTS[0])
    forms = [TEXTS[0], {"prompt": TEXTS[0]}, ids, {"prompt_token_ids": ids}, np.array(ids)]
    outputs = embedder.embed(forms, **QUIET)
    assert all(isinstance(each, EmbeddingRequestOutput) and each.finished for each in outputs)
    assert [each.prompt_token_ids for each in outputs] == [ids] * 5
    assert vectors(outputs) == vectors(embedder.embed(TEXTS[0], **QUIET)) * 5
    expected = torch.nn.functional.normalize(hidden.mean(0), dim=0)
    np.testing.assert_allclose(outputs[0].outputs.embedding, expected, atol=5e-3)
    assert embedder.embed([], **QUIET) == []


def test_a_reranker_reads_the_pair_with_its_token_types(tiny_reranker):
    kind = transformers.BertForSequenceClassification
    expected = [logits_of(tiny_reranker, kind, "the tide", text) for text in TEXTS[:2]]
    with LLM(tiny_reranker, dtype="float16") as llm:
        raw = llm.score("the tide", TEXTS[:2], pooling_params=PoolingParams(False), **QUIET)
        [one] = llm.score(["the tide"], TEXTS[1], **QUIET)
        [classified] = llm.classify(TEXTS[0], **QUIET)
    assert [each.prompt_token_ids for each in raw] == [ids for ids, _ in expected]
    logits = [logit.item() for _, logit in expected]
    assert [each.outputs.score for each in raw] == pytest.approx(logits, abs=5e-3)
    assert one.outputs.score == pytest.approx(expected[1][1].sigmoid().item(), abs=5e-3)
    assert classified.outputs.num_classes == 1


@pytest.mark.parametrize("queries", [TEXTS[:1], TEXTS[::-1]])
def test_an_embedder_scores_by_the_cosine_with_each_sides_prompt(embedder, queries):
    asked = np.array(vectors(embedder.embed([f"query: {each}" for each in queries], **QUIET)))
    expected = (asked * vectors(embedder.embed(TEXTS, **QUIET))).sum(axis=1)
    scores = [each.outputs.score for each in embedder.score(queries, TEXTS, **QUIET)]
    assert scores == pytest.approx(expected, abs=1e-6)


def test_each_prompt_may_have_its_own_params(embedder):
    params = [PoolingParams(dimensions=4), PoolingParams(task="token_embed")]
    params += [PoolingParams(task="token_embed"), PoolingParams()]
    done = []

    class Bar(contextlib.nullcontext):
        update = staticmethod(done.append)

    outputs = embedder.encode(TEXTS, params, use_tqdm=lambda **_: Bar(Bar))
    lengths = [len(each.prompt_token_ids) for each in outputs]
    shapes = [(4,), (lengths[1], WIDTH), (lengths[2], WIDTH), (WIDTH,)]
    assert [each.outputs.data.shape for each in outputs] == shapes
    assert outputs[2].outputs == embedder.encode(TEXTS[2], params[2], **QUIET)[0].outputs
    assert sum(done) == len(TEXTS)
    with pytest.raises(InvalidRequestError, match=rf"prompts\[3\] has 202 tokens;.* {LONGEST} "):
        embedder.encode([*TEXTS[:3], "cat " * 200], params, **QUIET)
    cut = embedder.embed("cat " * 200, tokenization_kwargs={"truncation": True}, **QUIET)
    assert vectors(cut) == vectors(embedder.embed("cat " * (LONGEST - 2), **QUIET))


def test_an_interrupted_call_leaves_the_llm_usable(embedder):
    class Bar(contextlib.nullcontext):
        def update(count):
            raise KeyboardInterrupt

    expected = vectors(embedder.embed(TEXTS, **QUIET))
    with pytest.raises(KeyboardInterrupt):
        embedder.embed(["cat " * 100] * 500, use_tqdm=lambda **_: Bar(Bar))
    assert vectors(embedder.embed(TEXTS, **QUIET)) == expected


def test_a_task_that_the_model_lacks_is_refused_with_those_that_it_has(embedder, tiny_llama):
    for call in (embedder.generate, embedder.classify):
        with pytest.raises(InvalidRequestError, match=r"cannot .*: its tasks are embed, "):
            call("tide")
    with LLM(tiny_llama) as llm:
        for call in (llm.embed, llm.encode, lambda text: llm.score(text, text)):
            with pytest.raises(InvalidRequestError, match="its tasks are generate"):
                call("tide")


@pytest.mark.parametrize("words", [["generate", "-p", "tide"], ["chat"], ["chat", "-q", "tide"]])
def test_the_command_line_says_that_an_embedder_cannot_generate(tiny_embedder, capsys, words):
    assert main([*words, "--model", str(tiny_embedder)]) != 0
    assert "cannot generate text: its tasks are embed" in capsys.readouterr().err


def test_the_async_engine_encodes_as_llm_does_and_can_abort(embedder, tiny_embedder):
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=tiny_embedder))

    async def encode(text, name):
        return [each async for each in engine.encode(text, PoolingParams(), name)]

    async def run():
        await engine.sleep(0, "keep")
        tasks = [asyncio.create_task(encode(text, str(at))) for at, text in enumerate(TEXTS)]
        while engine.get_num_unfinished_requests() < len(TEXTS):
            await asyncio.sleep(0.01)
        await engine.abort("0")
        await engine.wake_up()
        with pytest.raises(InvalidRequestError, match="cannot generate text"):
            await anext(engine.generate("tide", SamplingParams(), "4"))
        return await asyncio.gather(*tasks)

    try:
        aborted, *others = asyncio.run(run())
    finally:
        engine.shutdown()
    assert aborted == []
    assert [each.request_id for [each] in others] == ["1", "2", "3"]
    expected = embedder.encode(TEXTS[1:], **QUIET)
    assert [each.outputs for [each] in others] == [each.outputs for each in expected]
