"""Faults that other engines have shipped, tried on GPT-2: no BOS, and a context of 1,024."""

import pytest

from tests.server.servers import Server

OLD_FLAGS = """
    --dtype=bfloat16 --seed 42 --num-scheduler-steps 8 --multi-step-stream-outputs=False
    --disable-log-requests --gpu-memory-utilization 0.9 --max-num-seqs 256 -tp 2
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory, gpt2):
    """Started by a command line that was written for vLLM 0.6."""
    flags = [
        "--model",
        gpt2,
        "--tokenizer",
        gpt2,
        *OLD_FLAGS.split(),
        "--served-model-name",
        "tiny",
    ]
    program = "ebbtide.entrypoints.openai.api_server"
    with Server(tmp_path_factory.mktemp("gpt2"), *flags, program=program) as server:
        yield server.ready()


@pytest.fixture
def server(served):
    yield served
    served.wait_until_idle()
    assert served.complete(max_tokens=1).status == 200
    assert "Traceback" not in served.log


@pytest.mark.parametrize("prompt", ["", [], [[]], ["hi", ""]], ids=repr)
def test_an_empty_prompt_is_refused(server, prompt):
    assert server.complete(prompt=prompt).status == 400


def test_a_prompt_as_long_as_the_context_is_scored_and_a_longer_one_refused(server):
    token_ids = [13 + index % 7 for index in range(1025)]
    scored = server.complete(prompt=token_ids[:1024], echo=True, logprobs=1, max_tokens=0)
    logprobs = scored.json["choices"][0]["logprobs"]["token_logprobs"]
    assert len(logprobs) == 1024
    assert min(logprobs[-7:]) > -1  # the pattern is still followed at the last positions
    continued = server.complete(prompt=token_ids[:1023], echo=True, logprobs=1, max_tokens=1).json
    assert continued["usage"]["total_tokens"] == 1024
    assert continued["choices"][0]["logprobs"]["token_logprobs"] == logprobs
    assert server.complete(prompt=token_ids[:1024], max_tokens=1).status == 400
    for max_tokens in (0, 1):
        refused = server.complete(prompt=token_ids, echo=True, logprobs=1, max_tokens=max_tokens)
        assert refused.status == 400
        assert "1,025" in refused.error["message"]
        assert "1,024" in refused.error["message"]


@pytest.mark.parametrize("token_id", [50257, -1, "dog"])
def test_an_id_outside_the_vocabulary_is_refused_wherever_it_stands(server, token_id):
    assert server.complete(logit_bias={str(token_id): 1}).status == 400
    assert server.complete(stop_token_ids=[token_id]).status == 400
    assert server.complete(prompt=[5, token_id]).status == 400


def test_logprobs_show_real_letters_at_their_offsets(server):
    fields = {"echo": True, "logprobs": 5, "top_k": 1, "temperature": 0.05, "max_tokens": 2}
    [choice] = server.complete(prompt="naïve café sings", **fields).json["choices"]
    scores = choice["logprobs"]
    assert choice["text"].startswith("naïve café sings")
    assert "".join(scores["tokens"]) == choice["text"]
    assert scores["token_logprobs"][0] is None
    for token, offset in zip(scores["tokens"], scores["text_offset"], strict=True):
        assert choice["text"].startswith(token, offset)
