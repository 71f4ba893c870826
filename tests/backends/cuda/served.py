"""`LLM` on the CUDA backend, with graphs, in the type that compares best with transformers."""

from contextlib import ExitStack

import numpy as np
import pytest

from ebbtide import LLM, SamplingParams
from ebbtide.backends.cuda import backend
from ebbtide.backends.cuda.encoder.runner import CudaEncoderRunner
from ebbtide.backends.cuda.runner import CudaRunner
from ebbtide.types.sizes import KIB
from tests.backends.cuda.rig import PRECISE, TOLERANCE, CountingCapturer
from tests.backends.cuda.stand_in import ON_GPU

NUM_TOP = 5
SMALL = {"max_num_seqs": 1, "max_model_len": 64, "max_num_batched_tokens": 64}
SMALL |= {"speculative_config": "off", "max_logprobs": NUM_TOP}


@pytest.fixture
def serve(gpu, little_padding, request, monkeypatch):
    """Starts an `LLM`, whose `capturer` counts its graphs, and ends the one before."""
    if not ON_GPU:  # the interpreter is slow, so the worst case is left to the compile check
        request.getfixturevalue("stand_in")["granularity"] = 4 * KIB
        monkeypatch.setattr(CudaRunner, "run_worst_case", lambda runner: None)
    with ExitStack() as running:

        def start(folder, precision=PRECISE, **keywords):
            running.close()
            capturer = CountingCapturer()
            forced = {"dtype": precision, "new_capturer": lambda: capturer}
            monkeypatch.setattr(
                backend, "CudaRunner", lambda *args, **more: CudaRunner(*args, **more | forced)
            )
            monkeypatch.setattr(
                backend,
                "CudaEncoderRunner",
                lambda *args: CudaEncoderRunner(*args[:3], precision, *args[4:]),
            )
            llm = running.enter_context(LLM(folder, device="cuda", **SMALL | keywords))
            llm.capturer = capturer
            return llm

        yield start


def greedy(max_tokens, **more):
    settings = {"temperature": 0, "ignore_eos": True, "logprobs": NUM_TOP} | more
    return SamplingParams(max_tokens=max_tokens, **settings)


def errors_of(output, their_logprobs):
    """Of every logprob of every choice. `their_logprobs` scores all of a text but its first."""
    errors = []
    for choice in output.outputs:
        rows = their_logprobs([*output.prompt_token_ids, *choice.token_ids])
        for scores, row in zip(choice.logprobs, rows[-len(choice.token_ids) :], strict=True):
            errors += [score.logprob - row[token] for token, score in scores.items()]
    return np.abs(errors)


def check(output, their_logprobs):
    """On a GPU the type has 16 bits, and a router's near tie may fall the other way."""
    errors = errors_of(output, their_logprobs)
    assert (np.median(errors) if ON_GPU else errors.max()) < TOLERANCE, errors
