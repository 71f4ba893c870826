"""Turns a pooling request into the serving layer's terms. For a worker thread."""

import logging
import sys
from collections.abc import Sequence
from typing import Any

import msgspec

from ebbtide.chat.formatter import ChatOptions
from ebbtide.config.server import ServerSettings
from ebbtide.pooling_params import PoolingParams
from ebbtide.server.context import Context
from ebbtide.server.openai.translation import trusted_template
from ebbtide.server.pooling import writers
from ebbtide.server.pooling.requests import (
    AnyPoolingRequest,
    ClassifyRequest,
    EmbeddingRequest,
    PoolRequest,
    RerankRequest,
    ScoreRequest,
)
from ebbtide.serving.inputs.chat_plan import Chat
from ebbtide.serving.models import ServedModel
from ebbtide.serving.pooling.calls import PoolingCall
from ebbtide.serving.pooling.options import PairOptions, PoolingOptions
from ebbtide.serving.tasks import Task
from ebbtide.types import allowance
from ebbtide.types.checks import check_count, refusal
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.pooling import PoolingTask
from ebbtide.types.sizes import format_bytes

MAX_INPUTS = 65_536  # or pairs
MAX_INPUT_CHARACTERS = 2**26
MAX_RESULT_BYTES = 2**30  # as float32
MAX_INPUTS_IN_HEADER = 512  # whose metadata stays under the 64 KiB that clients read of a header
MAX_RANK_FIELDS = 64

_HEADER_BYTES_PER_INPUT = 1024  # as objects, as text, and on its way out
_SCORE_FIELDS = (
    ("queries", "documents"),
    ("queries", "items"),
    ("text_1", "text_2"),
    ("data_1", "data_2"),
)

logger = logging.getLogger(__name__)


def translate(
    request: AnyPoolingRequest, context: Context, request_id: str, arrival: float
) -> writers.PoolingWriter:
    """The writer has the checked `call`. Of the body it keeps only documents that it returns."""
    if isinstance(request, ClassifyRequest):
        writer, first = _translate_inputs(request, context, request_id, arrival)
    else:
        writer, first = _translate_pairs(request, context, request_id, arrival)
    call, settings = writer.call, context.settings
    if call.result_bytes > MAX_RESULT_BYTES:
        raise InvalidRequestError(
            f"the results would come to {format_bytes(call.result_bytes)}; the limit is "
            f"{format_bytes(MAX_RESULT_BYTES)}. Split the request."
        )
    if settings.enable_log_requests and not settings.disable_log_requests:
        state, most = call.states[-1], settings.max_log_len
        start = first[:most] if isinstance(first, str) else state.request.token_ids[:most].tolist()
        params = msgspec.json.encode(state.request.params).decode()
        message = "Request %r: %d inputs that begin %r, pooling %s"
        logger.info(message, writer.name, state.num_inputs, start, params)
    return writer


def _translate_inputs(
    request: ClassifyRequest, context: Context, request_id: str, arrival: float
) -> tuple[writers.PoolingWriter, object]:
    task: PoolingTask | None = "embed" if isinstance(request, EmbeddingRequest) else "classify"
    if isinstance(request, PoolRequest):
        task = request.task
    model = _model_for(task or "pooling", request, context)
    field, inputs = _inputs_of(request, context.settings)
    if request.prompt_name is not None and request.input_type not in (None, request.prompt_name):
        raise InvalidRequestError("give either input_type or prompt_name.", "input_type")
    options = _options(
        request,
        PoolingParams(request.use_activation, getattr(request, "dimensions", None), task),
        request.prompt_name or request.input_type,
    )
    if isinstance(request, EmbeddingRequest):
        _check_encoding(request, len(inputs))
    state = model.pooling.process(inputs, options, context.async_llm.new_request_id(), field)
    call = PoolingCall(model, [state], arrival)
    if not isinstance(request, EmbeddingRequest):
        return writers.ClassificationWriter(f"classify-{request_id}", call), inputs[0]
    if request.encoding_format == "bytes":
        call.kept_bytes = _HEADER_BYTES_PER_INPUT * len(inputs)
    prefix = "pool" if isinstance(request, PoolRequest) else "embd"
    return writers.RowsWriter(f"{prefix}-{request_id}", call, request), inputs[0]


def _translate_pairs(
    request: ScoreRequest | RerankRequest, context: Context, request_id: str, arrival: float
) -> tuple[writers.PoolingWriter, object]:
    model = _model_for("score", request, context)
    keys = ["text"]
    if isinstance(request, RerankRequest):
        fields, keys = ("query", "documents"), request.rank_fields or keys
        check_count("rank_fields", len(keys), MAX_RANK_FIELDS)
    else:
        fields = _score_fields(request)
    queries, documents = (_listed(name, getattr(request, name)) for name in fields)
    query_texts = _texts_of(fields[0], queries, ["text"])
    states = model.pooling.process_pairs(
        query_texts,
        _texts_of(fields[1], documents, list(dict.fromkeys(keys))),
        _options(request, PoolingParams(request.use_activation), request.prompt_name),
        PairOptions(
            max_tokens_per_query=request.max_tokens_per_query,
            max_tokens_per_doc=request.max_tokens_per_doc,
            instruction=request.instruction,
            chat_template_kwargs=request.chat_template_kwargs,
        ),
        context.async_llm.new_request_id,
        fields,
    )
    call = PoolingCall(model, states, arrival)
    if isinstance(request, ScoreRequest):
        return writers.ScoreWriter(f"score-{request_id}", call), query_texts[0]
    returned: list[str | bytes] = []
    for document in () if request.return_documents is False else documents:
        if not isinstance(document, str):
            document = msgspec.json.encode(document)
            allowance.keep(sys.getsizeof(document))
        returned.append(document)
        call.kept_bytes += sys.getsizeof(document) + 8
    writer = writers.RankingWriter(f"rerank-{request_id}", call, request.top_n, returned)
    return writer, query_texts[0]


def _model_for(task: Task, request: AnyPoolingRequest, context: Context) -> ServedModel:
    model, adapter = context.async_llm.resolve(request.model, task)
    if adapter is not None:
        raise InvalidRequestError("a LoRA adapter can only generate text.", "model")
    return model


def _options(
    request: AnyPoolingRequest, params: PoolingParams, prompt_name: str | None
) -> PoolingOptions:
    return PoolingOptions(
        params=params,
        truncate_prompt_tokens=request.truncate_prompt_tokens,
        truncation_side=request.truncation_side,
        add_special_tokens=request.add_special_tokens,
        prompt_name=prompt_name,
        priority=request.priority or 0,
        max_characters=MAX_INPUT_CHARACTERS,
        # Clients of OpenAI's route may tokenise as OpenAI's models do.
        distrusts_token_ids=type(request) is EmbeddingRequest,
    )


def _inputs_of(request: ClassifyRequest, settings: ServerSettings) -> tuple[str, list[Any]]:
    if (request.input is None) == (request.messages is None):
        raise InvalidRequestError("give either input or messages.", "input")
    field = "messages" if request.input is None else "input"
    given = getattr(request, field)
    if field == "input" and given and isinstance(given[0], dict) and "role" not in given[0]:
        given = _texts_of(field, _listed(field, given), ["text"])  # Jina's objects
    is_one = isinstance(given, str) or (given and isinstance(given[0], int | dict))
    inputs = [given] if is_one else given
    check_count(field, len(inputs), MAX_INPUTS)
    options = ChatOptions(
        chat_template=trusted_template(request, settings),
        add_generation_prompt=bool(request.add_generation_prompt),
        continue_final_message=bool(request.continue_final_message),
        chat_template_kwargs=request.chat_template_kwargs,
    )

    def is_chat(each: object) -> bool:
        has_messages = isinstance(each, list) and bool(each) and isinstance(each[0], dict)
        return has_messages or field == "messages"

    return field, [Chat(each, options) if is_chat(each) else each for each in inputs]


def _check_encoding(request: EmbeddingRequest, num_inputs: int) -> None:
    if request.encoding_format == "bytes" and num_inputs > MAX_INPUTS_IN_HEADER:
        raise InvalidRequestError(
            f"encoding_format bytes lists each input in a header, so it takes at most "
            f"{MAX_INPUTS_IN_HEADER:,} inputs, not {num_inputs:,}. Use bytes_only or base64.",
            "encoding_format",
        )


def _score_fields(request: ScoreRequest) -> tuple[str, str]:
    given = {name for pair in _SCORE_FIELDS for name in pair if getattr(request, name) is not None}
    for pair in _SCORE_FIELDS:
        if given == set(pair):
            return pair
    wanted = "; ".join(" and ".join(pair) for pair in _SCORE_FIELDS)
    raise InvalidRequestError(f"give one of these pairs of fields: {wanted}.", "queries")


def _listed(field: str, given: Any) -> list[Any]:
    listed = given if isinstance(given, list) else [given]
    check_count(field, len(listed), MAX_INPUTS)
    return listed


def _texts_of(field: str, items: Sequence[Any], keys: Sequence[str]) -> list[str]:
    texts = []
    for index, item in enumerate(items):
        text = item if isinstance(item, str) else _text_in(item, keys)
        if text is None:
            wanted = f"text, or an object with text in {' or '.join(keys)[:200]}"
            raise InvalidRequestError(str(refusal(f"{field}[{index}]", wanted, item)), field)
        texts.append(text)
    return texts


def _text_in(item: object, keys: Sequence[str]) -> str | None:
    """For Cohere's and Jina's objects, and vLLM's with `content`. None if it has an image."""
    if not isinstance(item, dict):
        return None
    if isinstance(parts := item.get("content"), list) and "text" not in item:
        values = [part.get("text") if isinstance(part, dict) else None for part in parts]
    elif len(keys) == 1:
        values = [item.get(keys[0])]
    else:
        values = [f"{key}: {item[key]}" for key in keys if item.get(key) is not None]
    texts = [value for value in values if isinstance(value, str)]
    if not texts or len(texts) < len(values):
        return None
    text = "\n".join(texts)
    allowance.keep(sys.getsizeof(text))
    return text
