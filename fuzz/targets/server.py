"""Request bodies, through the server's application and a real engine, with no socket."""

import asyncio
import contextlib
import json
import logging
import re

import psutil

from ebbtide.config.engine import by_name
from ebbtide.config.parsing import arguments
from ebbtide.config.parsing.flag_parser import FlagParser
from ebbtide.engine_core.process import EngineProcess
from ebbtide.server.context import Context
from ebbtide.server.http.asgi import Peer
from ebbtide.server.lifecycle import OwnEngine
from ebbtide.serving.async_llm import AsyncLLM
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.sizes import MIB
from fuzz.target import Target, as_seeds
from tests.checkpoints import write_checkpoint, write_json
from tests.pooling_models import write_embedder, write_encoder

_SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": true}'}}
_MESSAGES = [
    {"role": "system", "content": [{"type": "text", "text": "Be"}]},
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "4"},
]
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
BODIES = (
    {"prompt": "Hello", "max_tokens": 2, "echo": True, "logprobs": 2, "stop": ["a"], "seed": 1},
    {"prompt": [[5, 6], [7]], "n": 2, "logit_bias": {"5": 1.5}, "top_k": 3, "top_p": 0.5} | _STREAM,
    {"prompt": [5], "use_beam_search": True, "best_of": 2, "length_penalty": 2, "priority": 1},
    {"prompt": "a", "bad_words": ["red"], "allowed_token_ids": [5, 6], "min_tokens": 1}
    | {"truncate_prompt_tokens": 1, "cache_salt": "a", "return_token_ids": True, "min_p": 0.1},
    {"prompt": "a", "guided_choice": ["a", "b"], "temperature": 0, "repetition_penalty": 1.5},
    {"messages": _MESSAGES, "logprobs": True, "top_logprobs": 1, "max_completion_tokens": 2},
    {"messages": _MESSAGES[:1], "chat_template_kwargs": {"a": 1}, "documents": [{"a": "b"}]}
    | {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
    {"messages": _MESSAGES, "tool_choice": {"type": "function", "function": {"name": "f"}}}
    | {"tools": [{"type": "function", "function": {"name": "f", "parameters": _SCHEMA}}]}
    | _STREAM,
    {"tokens": [5, 6]},
)
SOURCES = ["server/openai/requests.py", "chat/messages.py", "chat/tool_parsers/offer.py"]
_FUNCTION = {"type": "function", "name": "f", "parameters": _SCHEMA}
_GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "a+"}
_PARTS = [{"type": "input_text", "text": "Be"}]
_ITEMS = [
    {"role": "developer", "content": _PARTS},
    {"type": "additional_tools", "tools": [_FUNCTION]},
    {"type": "agent_message", "author": "a", "content": _PARTS},
    {"type": "reasoning", "summary": [], "encrypted_content": "ebbtide.1.SG0="},
    {"type": "message", "role": "assistant", "content": "Yes"},
    {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
    {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "a"},
    {"type": "function_call_output", "call_id": "1", "output": _PARTS},
]
_TOOLS = [
    {"type": "namespace", "name": "n", "description": "N", "tools": [_FUNCTION]},
    {"type": "custom", "name": "c", "format": _GRAMMAR},
    {"type": "web_search"},
]
_ALLOWED = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "c"}]}
RESPONSE_BODIES = (
    {"input": "Hello", "instructions": "Be", "top_logprobs": 1, "metadata": {"a": "b"}},
    {"input": _ITEMS[2:], "tool_choice": "none", "truncation": "auto", "store": False},
    {"input": _ITEMS[:2], "tool_choice": _FUNCTION, "reasoning": {"effort": "low"}},
    {"input": "a", "tools": _TOOLS, "tool_choice": _ALLOWED, "stream": True},
    {"input": "a", "text": {"format": {"type": "json_schema", "name": "a", "schema": _SCHEMA}}}
    | {"include": ["message.output_text.logprobs"], "max_output_tokens": 2, "stream": True},
)
_BLOCKS = [{"type": "text", "text": "Be", "cache_control": {"type": "ephemeral"}}]
_THOUGHT = {"type": "thinking", "thinking": "Hm", "signature": "a"}
_USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": True}}
_RESULT = {"type": "tool_result", "tool_use_id": "1", "content": _BLOCKS, "is_error": True}
_DOCUMENT = {"type": "document", "title": "A", "source": {"type": "text", "data": "b"}}
_ADDITION = {
    "type": "tool_addition",
    "tool": {"type": "tool_definition", "definition": {"name": "f"}},
}
_CHANGE = {"role": "system", "content": [_ADDITION], "output_config": {"effort": "low"}}
_TURNS = [
    {"role": "assistant", "content": [_THOUGHT, _USE]},
    {"role": "user", "content": [_RESULT, _DOCUMENT]},
    {"role": "assistant", "content": "So"},
]
MESSAGE_BODIES = (
    {"system": _BLOCKS, "messages": _TURNS[1:], "stop_sequences": ["a"], "max_tokens": 2},
    {"system": "x-anthropic-billing-header: 1", "messages": _TURNS[:2], "stream": True}
    | {"tools": [{"name": "f", "input_schema": _SCHEMA}], "tool_choice": {"type": "any"}},
    {"system": "Be", "messages": [_TURNS[1], _CHANGE], "tool_choice": {"type": "none"}},
    {"system": "Be", "messages": _TURNS[1:2], "thinking": {"type": "adaptive"}}
    | {"output_config": {"effort": "high", "format": {"type": "json_schema", "schema": _SCHEMA}}},
)
_CUT = {"truncate_prompt_tokens": 8, "truncation_side": "left", "use_activation": False}
_PAGES = ["a", {"text": "b", "page": 1}, {"content": [{"type": "text", "text": "c"}]}]
POOLING_BODIES = (
    {"input": ["tide", [2, 5, 3]], "encoding_format": "base64", "embed_dtype": "bfloat16"} | _CUT,
    {"input": "a", "encoding_format": "float", "dimensions": 2, "input_type": "query"},
    {"input": [5], "encoding_format": "base64", "task": "token_embed", "endianness": "big"},
    {"query": "a", "documents": _PAGES, "top_n": 1, "rank_fields": ["text"]} | _CUT,
    {"queries": ["a", "b"], "items": ["c", "d"], "max_tokens_per_doc": 1, "priority": 1},
)


def write_short_model(folder):
    """Its replies are short unless a request says otherwise."""
    return write_checkpoint(folder, generation_config={"max_new_tokens": 3})


@contextlib.contextmanager
def request_body(folder):
    parser = FlagParser()
    arguments.add_serve_arguments(parser)
    folders = [write_short_model(folder / "chat"), write_embedder(folder / "embedder")]
    folders.append(write_encoder(folder / "reranker", labels=["relevant"]))
    models = [{"model": str(each), "served_model_name": each.name} for each in folders]
    write_json(folder / "serve.yaml", {"models": models})
    words = ["--config", str(folder / "serve.yaml"), "--device", "cpu", "--num-threads", "1"]
    # This process stands for the HTTP process, so all that it holds already counts too.
    limit = 512 + psutil.Process().memory_info().rss // MIB
    settings = arguments.read_serve_settings(
        parser.parse_command_line([*words, "--memory-limit", f"{limit}MiB"])
    )
    process = EngineProcess(by_name(settings.models), serving=True)
    with contextlib.closing(process), asyncio.Runner() as runner, _logged_errors() as errors:
        context = Context(settings, AsyncLLM(process, settings.models))
        app = OwnEngine(context).app

        def parse(data):
            errors.clear()
            replies = [runner.run(_post(context, app, path, data)) for path in _paths_for(data)]
            statuses = [status for status, _ in replies]
            if errors:
                raise errors[0]
            assert max(statuses) < 500, statuses
            if min(statuses) != 200:
                raise InvalidRequestError(f"the replies are {replies}")

        try:
            yield Target(
                parse,
                as_seeds(
                    *({"model": "chat"} | body for body in BODIES),
                    *RESPONSE_BODIES,
                    *MESSAGE_BODIES,
                    *POOLING_BODIES,
                ),
                [
                    *SOURCES,
                    "server/openai/responses/*.py",
                    "server/anthropic/*.py",
                    "server/pooling/*.py",
                ],
            )
        finally:
            context.async_llm.workers.close()


def _paths_for(body):
    if b'"query":' in body or b'"queries"' in body:
        return ["/score" if b'"queries"' in body else "/rerank"]
    if b'"encoding_format"' in body:
        return ["/pooling" if b'"task"' in body else "/v1/embeddings"]
    if re.search(rb'"system"\s*:', body):
        return ["/v1/messages", "/v1/messages/count_tokens"]
    if b'"input"' in body:
        return ["/v1/responses"]
    if b'"tokens"' in body:
        return ["/detokenize"]
    return ["/v1/chat/completions" if b'"messages"' in body else "/v1/completions", "/tokenize"]


async def _post(context, app, path, body):
    """Returns the status and the reply, having checked that it is strict JSON."""
    context.async_llm.client.attach()
    sent = []

    async def receive():
        return {"type": "http.request", "body": body, "more_body": False}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
    await app(scope | {"state": {"connection": Peer(context.async_llm.budget)}}, receive, send)
    start, *pieces = sent
    reply = b"".join(piece["body"] for piece in pieces)
    if (b"content-type", b"application/octet-stream") in start["headers"]:
        return start["status"], reply
    events = [line[6:] for line in reply.split(b"\n") if line.startswith(b"data: {")]
    for document in events or [reply]:
        json.loads(document, parse_constant=_refuse_constant)
    return start["status"], reply


def _refuse_constant(name):
    raise AssertionError(f"the reply has {name}")


@contextlib.contextmanager
def _logged_errors():
    """The server answers 500 and logs the exception, which says more."""
    errors = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: errors.append(
        record.exc_info[1] if record.exc_info else AssertionError(record.getMessage())
    )
    logging.getLogger("ebbtide").addHandler(handler)
    try:
        yield errors
    finally:
        logging.getLogger("ebbtide").removeHandler(handler)
