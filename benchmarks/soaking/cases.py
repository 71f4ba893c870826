"""The soak's requests: one kind for each feature, and the mistakes that clients make."""

import json
import random
from dataclasses import dataclass
from typing import Any

from tests.pictures import data_url, in_base64, picture

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"

_SUBJECTS = ("the tide", "a lighthouse", "naïve cafés", "海の波", "salt", "old maps", "herons")
_PLAIN_KINDS = ("greedy", "choices", "beams", "long", "repetitive", "logprobs", "regex", "chat")
# Long enough to share blocks, and to be cut into chunks.
_BACKGROUND = "You keep the log of a harbour. Note the wind, the water and every boat. " * 6


@dataclass(frozen=True)
class Case:
    kind: str
    route: str
    body: dict[str, Any]

    @property
    def generates(self) -> bool:
        return self.route not in (EMBEDDINGS, RERANK)

    @property
    def can_stream(self) -> bool:
        return self.generates and not {"use_beam_search", "prompt_logprobs"} & self.body.keys()


def good_cases(draw: random.Random) -> list[Case]:
    """One of each kind. No two calls give the same prompts or grammars, so caches keep filling."""
    cases = _openai_cases(draw, "first") + _openai_cases(draw, "second")
    # The hybrid's tokenizer and template are the tests' own, with few tokens and no tools.
    for model in ("adapter", "hybrid"):
        cases += [case for case in _openai_cases(draw, model) if case.kind in _PLAIN_KINDS]
    for model in ("first", "adapter", "hybrid"):
        cases += _cases_of_each_protocol(draw, model, with_image=model == "hybrid")
    return cases + _pooling_cases(draw)


def _cases_of_each_protocol(draw: random.Random, model: str, with_image: bool) -> list[Case]:
    number = draw.randrange(10**6)
    question = f"Entry {number}: what of {draw.choice(_SUBJECTS)}?"
    image = picture(draw.randrange(20, 120), draw.randrange(20, 120), seed=number)
    source = {"type": "base64", "media_type": "image/png", "data": in_base64(image)}
    parts = {
        CHAT: ({"type": "image_url", "image_url": {"url": data_url(image)}}, "text"),
        RESPONSES: ({"type": "input_image", "image_url": data_url(image)}, "input_text"),
        MESSAGES: ({"type": "image", "source": source}, "text"),
    }
    cases = []
    for route, (image_part, text_type) in parts.items():
        content = [{"type": text_type, "text": _BACKGROUND[:200] + question}]
        if with_image:
            content.insert(draw.randrange(2), image_part)
        messages = [{"role": "user", "content": content}]
        body = {"messages": messages, "max_tokens": 16}
        if route == RESPONSES:
            body = {"input": messages, "max_output_tokens": 16, "store": False}
        body |= {"model": model, "temperature": 0.9, "seed": number}
        cases.append(Case("image" if with_image else "protocol", route, body))
    return cases


def _pooling_cases(draw: random.Random) -> list[Case]:
    texts = [
        f"{draw.random()} {draw.choice(_SUBJECTS)}. {_BACKGROUND[: draw.randrange(400)]}"
        for _ in range(12)
    ]
    ranking = {"model": "reranker", "query": draw.choice(_SUBJECTS), "documents": texts[:4]}
    return [
        Case("one embedding", EMBEDDINGS, {"model": "embedder", "input": texts[0]}),
        Case("embeddings", EMBEDDINGS, {"model": "embedder", "input": texts}),
        Case("ranking", RERANK, ranking),
    ]


def _openai_cases(draw: random.Random, model: str) -> list[Case]:
    number = draw.randrange(10**6)
    question = f"Entry {number}: say something of {draw.choice(_SUBJECTS)}."
    sampled = {"temperature": 0.9, "seed": number}
    schema = {
        "type": "object",
        "properties": {f"n{number}": {"type": "boolean"}, "word": {"enum": ["ebb", "flood"]}},
        "required": [f"n{number}", "word"],
    }
    tools = [{"type": "function", "function": {"name": "note", "parameters": schema}}]
    completions = {
        "greedy": {},
        "sampled": sampled | {"top_p": 0.9, "top_k": 50, "min_p": 0.02},
        "penalties": sampled | {"repetition_penalty": 1.2, "frequency_penalty": 0.4},
        "choices": sampled | {"n": 3},
        "beams": {"use_beam_search": True, "n": 2, "max_tokens": 8},
        "several prompts": {"prompt": [question, _BACKGROUND + question]},
        "token ids": {"prompt": [draw.randrange(100, 2000) for _ in range(40)]},
        "long": {"prompt": _BACKGROUND + question, "max_tokens": 48, "ignore_eos": True},
        "repetitive": {"prompt": f"red {number} green blue. " * 5, "max_tokens": 32},
        "stop strings": {"stop": [" the", ".\n"], "min_tokens": 3},
        "logprobs": sampled | {"logprobs": 3, "echo": True},
        "prompt logprobs": {"prompt_logprobs": 2, "max_tokens": 2},
        "bias": {"logit_bias": {"300": 8}, "bad_words": ["the"]},
        "allowed ids": sampled | {"allowed_token_ids": list(range(400, 440))},
        "truncated": {"prompt": _BACKGROUND + question, "truncate_prompt_tokens": 20},
        "regex": sampled | {"structured_outputs": {"regex": f"{number} [a-z]{{3,12}}"}},
        "choice": {"structured_outputs": {"choice": ["high", "low", str(number)]}},
        "grammar": {"guided_grammar": f'root ::= ("ebb " | "flood ")+ "{number}"'},
    }
    chats = {
        "chat": sampled | {"logprobs": True, "top_logprobs": 2},
        "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        "forced call": {"tools": tools, "tool_choice": "required", "max_tokens": 48},
        "offered tools": {"tools": tools},
    }
    common = {"model": model, "temperature": 0, "max_tokens": 12, "return_token_ids": True}
    messages = [{"role": "system", "content": _BACKGROUND}, {"role": "user", "content": question}]
    return [
        *(
            Case(kind, COMPLETIONS, common | {"prompt": question} | fields)
            for kind, fields in completions.items()
        ),
        *(Case(kind, CHAT, common | {"messages": messages} | own) for kind, own in chats.items()),
    ]


def bad_case(draw: random.Random, model: str) -> Case:
    """Must get a status from 400 to 499."""
    mistakes = {
        "unknown model": {"model": f"absent-{draw.random()}"},
        "too long": {"prompt": "word " * 5000},
        "empty prompt": {"prompt": ""},
        "wrong type": {"max_tokens": "many"},
        "out of range": {"top_p": 7},
        "unknown token": {"prompt": [10**8]},
        "broken regex": {"guided_regex": f"({draw.random()}"},
        "broken schema": {"guided_json": {"type": f"nothing{draw.random()}"}},
        "refused field": {"suffix": "end"},
        "too deep": {"user": json.loads("[" * 100 + "]" * 100)},
    }
    kind = draw.choice(list(mistakes))
    return Case(kind, COMPLETIONS, {"model": model, "prompt": "Hello"} | mistakes[kind])


def broken_message(draw: random.Random) -> tuple[bytes, bool]:
    """Bytes that are no whole request, and whether the server can tell so and must refuse them."""
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n".encode()
    return draw.choice(
        [
            (head % 9 + b'{"prompt"', True),
            (head % 4 + b"\xff\xfe\x00{", True),
            (head % 10**10, True),
            (b"not HTTP at all\r\n\r\n", True),
            (head % 500 + b'{"prompt": "half of a bo', False),
            (b"POST /v1/comp", False),
        ]
    )
