"""Chats on Qwen3.6's template compute little twice, though a state cannot be wound back."""

import json

import pytest
import tokenizers

from ebbtide import LLM, SamplingParams
from tests.families import save_family
from tests.structured.schemas import DIGIT, FLAG, record

PLACE = record(city={"enum": ["Oslo", "Rome"]}, days=DIGIT, metric=FLAG)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PLACE}}]
SYSTEM = {"role": "system", "content": "You are the voice of the weather. " * 8}
SLACK = 64


@pytest.fixture(scope="module")
def model(tmp_path_factory, shared_data):
    folder = tmp_path_factory.mktemp("qwen3_5")
    save_family(folder, "qwen3_5", vocab_size=320, max_position_embeddings=2**14)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = shared_data / "models" / "templates" / "Qwen3.6.jinja"
    with LLM(folder, chat_template=str(template), num_threads=1) as llm:
        yield llm


@pytest.fixture
def llm(model):
    model.reset_prefix_cache()
    return model


def num_computed(output):
    return len(output.prompt_token_ids) - output.num_cached_tokens


def through_last_question(llm, messages):
    """The tokens up to the end of the last user turn."""
    end = max(index for index, each in enumerate(messages) if each["role"] == "user") + 1
    return llm.get_tokenizer().apply_chat_template(messages[:end], TOOLS)


def test_each_of_twenty_turns_computes_only_what_follows_the_last_shared_user_turn(llm):
    end_of_thinking = llm.get_tokenizer().convert_tokens_to_ids("</think>")
    messages, shared, excesses = [SYSTEM], [], []

    def ask(tool_choice, max_tokens):
        nonlocal shared
        # A random model thinks in noise, which the bias ends after some dozens of tokens.
        bias = {end_of_thinking: 4.0}
        params = SamplingParams(seed=len(messages), max_tokens=max_tokens, logit_bias=bias)
        options = {"tool_choice": tool_choice, "parallel_tool_calls": False, "use_tqdm": False}
        [output] = llm.chat(messages, params, tools=TOOLS, **options)
        assert list(output.prompt_token_ids[: len(shared)]) == shared
        excesses.append(len(shared) - output.num_cached_tokens)
        shared = through_last_question(llm, messages)
        reply = output.outputs[0]
        messages.append(
            {"role": "assistant", "content": reply.content, "reasoning": reply.reasoning}
        )
        return reply

    for number in range(20):
        messages.append({"role": "user", "content": f"And day {number}?" + " Say." * (number % 7)})
        for _ in range(number % 3):
            [call] = ask("required", 2000).tool_calls
            assert json.loads(call.arguments).keys() == PLACE["properties"].keys()
            function = {"name": call.name, "arguments": call.arguments}
            messages[-1]["tool_calls"] = [{"id": call.id, "function": function}]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "Rain. " * 9})
        ask("none", 60)
    assert sum(bool(message.get("reasoning")) for message in messages) > 30
    assert max(excesses) <= SLACK


@pytest.mark.parametrize("are_together", [False, True])
def test_eight_conversations_compute_their_system_prompt_once(llm, are_together):
    chats = [[SYSTEM, {"role": "user", "content": f"{n} is my town. " * 30}] for n in range(8)]
    outputs = []
    for batch in [chats] if are_together else [[chat] for chat in chats]:
        outputs += llm.chat(batch, SamplingParams(max_tokens=4), tools=TOOLS, use_tqdm=False)
    columns = zip(*(output.prompt_token_ids for output in outputs), strict=False)
    common = next(index for index, column in enumerate(columns) if len(set(column)) > 1)
    own = sum(len(output.prompt_token_ids) - common for output in outputs)
    assert common > 1000
    # A checkpoint lies at the end of a block of 16, and two tokens before the prompts part.
    assert sum(map(num_computed, outputs)) <= common + own + 7 * 17
