"""Turns a request for a response into the serving layer's terms. For a worker thread."""

import bisect
import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from ebbtide.chat.formatter import ChatOptions
from ebbtide.chat.messages import Message
from ebbtide.sampling_params import SamplingParams
from ebbtide.server.context import Context
from ebbtide.server.generating import max_tokens_of, new_generation
from ebbtide.server.openai.requests import SamplingFields
from ebbtide.server.openai.response_format import structured_outputs_of
from ebbtide.server.openai.responses.history import as_items
from ebbtide.server.openai.responses.items import is_open_answer, messages_of
from ebbtide.server.openai.responses.replies import Response
from ebbtide.server.openai.responses.requests import ResponseRequest
from ebbtide.server.openai.responses.store import stored_bytes
from ebbtide.server.openai.responses.tools import Toolbox
from ebbtide.server.openai.responses.writer import Keeping, ResponseWriter
from ebbtide.serving.inputs.chat_plan import Chat
from ebbtide.serving.inputs.processor import RequestInput
from ebbtide.serving.models import ServedModel
from ebbtide.serving.output_processor import RequestState
from ebbtide.types import allowance
from ebbtide.types.checks import checked_integer
from ebbtide.types.errors import InvalidRequestError, PromptTooLongError

_LOGPROBS = "message.output_text.logprobs"
_PACKED_REASONING = "reasoning.encrypted_content"
_PART_FOR_THE_ANSWER = 1 / 4  # of the context: the most that truncation makes room for
# The serving layer names a chat's fields.
_FIELD_NAMES = {
    "messages": "input",
    "prompt": "input",
    "logprobs": "top_logprobs",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}


class Caller(NamedTuple):
    response_id: str
    arrival: float
    owner: str | None = None


def brief_of(request: ResponseRequest, response_id: str, model_name: str) -> Response:
    """The response before it has begun, without what may be long."""
    effort = request.reasoning.effort if request.reasoning else None
    return Response(
        response_id,
        int(time.time()),
        model_name,
        previous_response_id=request.previous_response_id,
        max_output_tokens=request.max_output_tokens,
        top_logprobs=request.top_logprobs or 0,
        parallel_tool_calls=request.parallel_tool_calls is not False,
        truncation=request.truncation or "disabled",
        reasoning={"effort": effort, "summary": None},
    )


def translate(request: ResponseRequest, context: Context, caller: Caller) -> ResponseWriter:
    """Its input is whole: what it named by id has been put in."""
    model, adapter = context.async_llm.resolve(request.model)
    items, toolbox = as_items(request.input or []), Toolbox()
    tools = toolbox.add("tools", request.tools or [])
    messages = messages_of(items, toolbox, takes_images=model.inputs.images is not None)
    if request.instructions:
        messages.insert(0, {"role": "system", "content": request.instructions})
    if not messages:
        raise InvalidRequestError("input is empty. Send text, or at least one message.", "input")
    is_open = bool(items) and is_open_answer(items[-1])
    continues = is_open and bool(messages[-1]["content"]) and "tool_calls" not in messages[-1]

    def process(kept: list[Message]) -> RequestState:
        given = RequestInput(
            Chat(kept, options),
            params,
            priority=request.priority or 0,
            cache_salt=request.cache_salt,
            has_own_length=_max_tokens(request) is not None,
            adapter=adapter,
        )
        return model.inputs.process([given], context.async_llm.new_request_id)[0]

    try:
        options = _chat_options(request, toolbox, continues)
        params = _sampling_params(request, model)
        if request.truncation == "auto":
            state = _truncated(messages, process, model.limits.max_model_len, params.max_tokens)
        else:
            state = process(messages)
    except InvalidRequestError as error:
        field = (error.param or "").partition("[")[0]
        error.param = _FIELD_NAMES.get(field, error.param)
        raise

    is_streamed = bool(request.stream)
    generation = new_generation(
        model, [state], context.settings, caller.response_id, caller.arrival, is_streamed
    )
    brief = brief_of(request, caller.response_id, (adapter or model).name)
    brief.temperature, brief.top_p = params.temperature, params.top_p
    keeping = None if request.store is False else _keeping(context, caller.owner, items)
    brief.store = keeping is not None
    packs = _PACKED_REASONING in (request.include or ())
    echoes = _echoes(request, tools)
    return ResponseWriter(generation, is_streamed, brief, echoes, toolbox.names, packs, keeping)


def _truncated(
    messages: list[Message],
    process: Callable[[list[Message]], RequestState],
    context: int,
    max_tokens: int | None,
) -> RequestState:
    """Of a prompt that is too long, drops the fewest first turns that leave room for an answer.

    The instructions before them stay.
    """
    longest = context - min(max_tokens or context, int(context * _PART_FOR_THE_ANSWER))
    starts = [place for place, message in enumerate(messages) if message["role"] == "user"]
    with contextlib.suppress(PromptTooLongError):
        return process(messages)

    def from_turn(start: int) -> list[Message]:
        return messages[: starts[0]] + messages[start:]

    def fits(start: int) -> bool:
        try:
            return len(process(from_turn(start)).request.prompt_token_ids) <= longest
        except PromptTooLongError:
            return False

    # If not even the last turn fits, this raises its error.
    turn = bisect.bisect_left(starts, True, 0, len(starts) - 1, key=fits)
    return process(from_turn(starts[turn]) if starts else messages)


def _chat_options(request: ResponseRequest, toolbox: Toolbox, continues: bool) -> ChatOptions:
    if "chat_template" in (request.chat_template_kwargs or {}):
        message = "chat_template is refused: a response takes no template. Leave it out."
        raise InvalidRequestError(message, "chat_template_kwargs")
    return ChatOptions(
        add_generation_prompt=not continues,
        continue_final_message=continues,
        chat_template_kwargs=request.chat_template_kwargs,
        tools=toolbox.for_chat,
        tool_choice=toolbox.choice(request.tool_choice),
        parallel_tool_calls=request.parallel_tool_calls,
        reasoning_effort=request.reasoning.effort if request.reasoning else None,
        mm_processor_kwargs=request.mm_processor_kwargs,
        media_io_kwargs=request.media_io_kwargs,
    )


def _max_tokens(request: ResponseRequest) -> int | None:
    return max_tokens_of(request, ("max_output_tokens", "max_tokens"), 1)


def _sampling_params(request: ResponseRequest, model: ServedModel) -> SamplingParams:
    fields = {name: getattr(request, name) for name in SamplingFields.__struct_fields__}
    num_top = checked_integer("top_logprobs", request.top_logprobs or 0, 0)
    structure = structured_outputs_of(request)
    if structure is not None and structure.asked_in == "response_format":
        structure.asked_in = "text.format"
    fields |= {
        "max_tokens": _max_tokens(request),
        "logprobs": num_top if num_top or _LOGPROBS in (request.include or ()) else None,
        "prompt_logprobs": None,
        "structured_outputs": structure,
    }
    return model.inputs.sampling_params(**fields)


def _keeping(context: Context, owner: str | None, items: list[Any]) -> Keeping | None:
    store, inputs = context.responses, list(map(_json, items))
    return Keeping(store, owner, inputs) if store.has_room_for(inputs) else None


def _echoes(request: ResponseRequest, tools: list[dict[str, Any]]) -> dict[str, bytes]:
    text_format = request.text_format
    if text_format.type == "json_schema" and text_format.name is None:
        text_format.name = "response"
    fields = {
        "instructions": request.instructions,
        "metadata": request.metadata or {},
        "text": {"format": text_format},
        "tool_choice": request.tool_choice or "auto",
        "tools": tools,
    }
    return {name: _json(value) for name, value in fields.items()}


def _json(value: object) -> bytes:
    text = msgspec.json.encode(value)
    allowance.keep(stored_bytes([text]))
    return text
