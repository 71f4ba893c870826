"""Turns a request into the serving layer's terms. For a worker thread."""

import functools
import logging
from typing import Any

from ebbtide.chat.formatter import ChatOptions
from ebbtide.sampling_params import StructuredOutputsParams
from ebbtide.server.anthropic.conversation import messages_of
from ebbtide.server.anthropic.requests import (
    CountTokensRequest,
    InputTool,
    MessagesRequest,
    ToolUseChoice,
)
from ebbtide.server.anthropic.writer import MessageWriter
from ebbtide.server.context import Context
from ebbtide.server.generating import new_generation
from ebbtide.serving.inputs.chat_plan import Chat
from ebbtide.serving.inputs.processor import RequestInput
from ebbtide.tokenizer.tokenizer import required_tokenizer
from ebbtide.types.checks import INT64_MAX, checked_text
from ebbtide.types.errors import InvalidRequestError, PromptTooLongError

logger = logging.getLogger(__name__)


def translate(
    request: MessagesRequest, context: Context, request_id: str, arrival: float
) -> MessageWriter:
    model, adapter = context.async_llm.resolve(request.model)
    params = model.inputs.sampling_params(
        max_tokens=request.max_tokens and min(request.max_tokens, INT64_MAX),
        stop=request.stop_sequences,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        seed=request.seed,
        structured_outputs=_structured_outputs(request),
    )
    given = RequestInput(
        _chat(request), params, None, request.priority or 0, request.cache_salt, adapter=adapter
    )
    try:
        states = model.inputs.process([given], context.async_llm.new_request_id)
    except PromptTooLongError as error:
        # Agents look for these very words, and then compact their history.
        message = f"prompt is too long: {error.num_tokens} tokens > {error.max_tokens} maximum"
        raise InvalidRequestError(message, "messages") from None
    name, is_streamed = f"msg_{request_id}", bool(request.stream)
    generation = new_generation(model, states, context.settings, name, arrival, is_streamed)
    is_cut_to_context = states[0].request.params.max_tokens != params.max_tokens
    return MessageWriter(name, generation, is_streamed, is_cut_to_context)


def count_prompt_tokens(request: CountTokensRequest, context: Context) -> int:
    """The prompt may be longer than the context."""
    inputs = context.async_llm.model_named(request.model).inputs
    text = inputs.chats.plan(*_chat(request), asked=_structured_outputs(request)).prompt
    return required_tokenizer(inputs.tokenizer, "messages").encode_end(text, False, 1).length


def _chat(request: CountTokensRequest) -> Chat:
    messages = messages_of(request)
    is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    if is_prefilled and not any(part["text"] for part in messages[-1]["content"]):
        messages.pop()
        is_prefilled = False
    effort: str | None = request.output_config.effort if request.output_config else None
    variables = request.chat_template_kwargs or {}
    if request.thinking is not None and request.thinking.type == "disabled":
        effort = "none"
    elif request.thinking is not None:
        variables = {"enable_thinking": True, "thinking": True, **variables}
    tools = request.tools or []
    functions = [_function(tool) for tool in tools if tool.type in (None, "custom")]
    if len(functions) < len(tools):
        _give_notice()
    choice = request.tool_choice or ToolUseChoice("auto")
    options = ChatOptions(
        tools=functions or None,
        add_generation_prompt=not is_prefilled,
        continue_final_message=is_prefilled,
        chat_template_kwargs=variables,
        tool_choice=_tool_choice(choice),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=effort,
    )
    return Chat(messages, options)


def _function(tool: InputTool) -> dict[str, Any]:
    fields = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }
    given = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": given}


def _tool_choice(choice: ToolUseChoice) -> str | dict[str, Any]:
    if choice.type == "tool":
        name = checked_text("tool_choice.name", choice.name)
        return {"type": "function", "function": {"name": name}}
    return "required" if choice.type == "any" else choice.type


def _structured_outputs(request: CountTokensRequest) -> StructuredOutputsParams | None:
    asked = (request.output_config and request.output_config.format) or request.output_format
    if asked is None:
        return None
    return StructuredOutputsParams(json=asked.schema, asked_in="output_config")


@functools.cache
def _give_notice() -> None:
    logger.warning("Passing over tools that Anthropic defines, such as web search, in requests.")
