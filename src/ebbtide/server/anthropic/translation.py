"""Turns a request into the serving layer's terms. For a worker thread."""

from typing import Any

from ebbtide.chat.formatter import ChatOptions
from ebbtide.sampling_params import StructuredOutputsParams
from ebbtide.server.anthropic.conversation import conversation_of
from ebbtide.server.anthropic.requests import (
    CountTokensRequest,
    InputTool,
    MessagesRequest,
    ToolUseChoice,
)
from ebbtide.server.anthropic.writer import MessageWriter
from ebbtide.server.context import Context
from ebbtide.server.generating import max_tokens_of, new_generation
from ebbtide.server.notices import give_notice
from ebbtide.serving.inputs.chat_plan import Chat
from ebbtide.serving.inputs.processor import InputProcessor, RequestInput
from ebbtide.types.checks import checked_text, shown
from ebbtide.types.errors import InvalidRequestError, PromptTooLongError


def translate(
    request: MessagesRequest, context: Context, request_id: str, arrival: float
) -> MessageWriter:
    model, adapter = context.async_llm.resolve(request.model)
    params = model.inputs.sampling_params(
        max_tokens=max_tokens_of(request, ("max_tokens",), 0),
        stop=request.stop_sequences,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        seed=request.seed,
        structured_outputs=_structured_outputs(request),
    )
    given = RequestInput(
        _chat(request, model.inputs),
        params,
        None,
        request.priority or 0,
        request.cache_salt,
        adapter=adapter,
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
    inputs = context.async_llm.resolve(request.model)[0].inputs
    return len(inputs.chat_token_ids(_chat(request, inputs), _structured_outputs(request)))


def _chat(request: CountTokensRequest, inputs: InputProcessor) -> Chat:
    messages, tools, effort = conversation_of(request, inputs.images is not None)
    last = messages[-1] if messages else {}
    is_prefilled = last.get("role") == "assistant" and "tool_calls" not in last
    if is_prefilled and not any(part["text"] for part in last["content"]):
        messages.pop()
        is_prefilled = False
    if is_prefilled and _structured_outputs(request):  # the schema's text would start over
        message = "output_config.format cannot be used with a prefilled reply. Leave one out."
        raise InvalidRequestError(message, "output_config")
    variables = request.chat_template_kwargs or {}
    if request.thinking is not None and request.thinking.type == "disabled":
        effort = "none"
    elif request.thinking is not None:
        variables = {"enable_thinking": True, "thinking": True, **variables}
    functions = [_function(tool) for tool in tools if not tool.is_anthropics]
    if len(functions) < len(tools):
        give_notice("Passing over tools that Anthropic defines, such as web search.")
    choice = request.tool_choice or ToolUseChoice("auto")
    options = ChatOptions(
        tools=functions or None,
        add_generation_prompt=not is_prefilled,
        continue_final_message=is_prefilled,
        chat_template_kwargs=variables,
        tool_choice=_tool_choice(choice, tools),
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


def _tool_choice(choice: ToolUseChoice, tools: list[InputTool]) -> str | dict[str, Any]:
    if choice.type == "tool":
        name = checked_text("tool_choice.name", choice.name)
        if any(tool.name == name and tool.is_anthropics for tool in tools):
            raise InvalidRequestError(
                f"tool_choice demands {shown(name)}, a tool of Anthropic's that this server does "
                "not have. Name a tool that has an input_schema.",
                "tool_choice",
            )
        return {"type": "function", "function": {"name": name}}
    return "required" if choice.type == "any" else choice.type


def _structured_outputs(request: CountTokensRequest) -> StructuredOutputsParams | None:
    asked = (request.output_config and request.output_config.format) or request.output_format
    if asked is None:
        return None
    return StructuredOutputsParams(json=asked.schema, asked_in="output_config")
