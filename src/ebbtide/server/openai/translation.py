"""Turns a completion or chat request into the serving layer's terms. For a worker thread."""

import copy
import dataclasses
import sys
from typing import Any, Protocol

import msgspec

from ebbtide.chat.formatter import ChatOptions
from ebbtide.chat.reply_parser import ReplyForm
from ebbtide.config.server import ServerSettings
from ebbtide.request import BeamSpec, EngineRequest
from ebbtide.sampling_params import MAX_CHOICES, SamplingParams
from ebbtide.server.generating import max_tokens_of, new_generation
from ebbtide.server.openai.requests import (
    MAX_PROMPTS,
    ChatRequest,
    CompletionRequest,
    SamplingFields,
    TokenizeRequest,
)
from ebbtide.server.openai.response_format import structured_outputs_of
from ebbtide.server.openai.writers import AnyWriter, ChatWriter, CompletionWriter
from ebbtide.serving.async_llm import AsyncLLM
from ebbtide.serving.inputs.chat_plan import Chat
from ebbtide.serving.inputs.processor import RequestInput
from ebbtide.serving.models import ServedModel
from ebbtide.serving.output_processor import RequestState
from ebbtide.types import allowance
from ebbtide.types.checks import check_count, checked_integer, refusal
from ebbtide.types.errors import InvalidRequestError

DEFAULT_COMPLETION_TOKENS = 16
# Each prompt gets its own copy of the sampling fields, and these can be long lists.
MAX_COPIED_BYTES = 4 * 2**20


class _HasTemplate(Protocol):
    chat_template: str | None
    chat_template_kwargs: dict[str, Any] | None


def translate(
    request: CompletionRequest | ChatRequest,
    async_llm: AsyncLLM,
    settings: ServerSettings,
    request_id: str,
    arrival: float,
) -> AnyWriter:
    """The writer has the checked `generation`. The body is not kept: it may queue for long."""
    model, adapter = async_llm.resolve(request.model)
    _check_streaming(request)
    if is_chat := isinstance(request, ChatRequest):
        params = _sampling_params(request, model, _chat_fields(request))
        prompts, name = [chat_of(request, settings)], f"chatcmpl-{request_id}"
    else:
        params = _sampling_params(request, model, _completion_fields(request, model))
        prompts, name = _split_prompts(request.prompt), f"cmpl-{request_id}"
    common = RequestInput(
        None,
        params,
        _beam(request, params),
        request.priority or 0,
        request.cache_salt,
        request.add_special_tokens,
        # A chat that sets no length may get one from the generation config.
        has_own_length=not is_chat or _max_tokens(request) is not None,
        adapter=adapter,
        suffix=_suffix(request),
    )
    _check_fan_out(len(prompts), params, common.beam)
    inputs = [dataclasses.replace(common, prompt=prompt) for prompt in prompts]
    states = model.inputs.process(inputs, async_llm.new_request_id, "At prompt[{}]: ")
    echoes = []
    for state in states:
        _check_min_tokens(params.min_tokens, state.request)
        if request.echo and not is_chat:
            echoes.append(_echoed_text(state))
            allowance.keep(sys.getsizeof(echoes[-1]))
    is_streamed, interval = bool(request.stream), request.stream_interval
    generation = new_generation(
        model, states, settings, name, arrival, is_streamed, interval, echoes
    )
    if isinstance(request, CompletionRequest):
        return CompletionWriter(name, request, generation, settings)
    _check_thinking_budget(
        states[0].reply_form or ReplyForm(), request.thinking_token_budget, params
    )
    return ChatWriter(name, request, generation, settings)


def _suffix(request: CompletionRequest | ChatRequest) -> str:
    suffix = request.suffix if isinstance(request, CompletionRequest) else None
    if suffix and request.echo:
        raise InvalidRequestError("echo cannot be used with suffix. Leave one out.", "suffix")
    return suffix or ""


def _echoed_text(state: RequestState) -> str:
    """The text as it was sent, unless only a part of it is used."""
    if state.prompt_text is not None and state.request.params.truncate_prompt_tokens is None:
        return state.prompt_text
    return state.pieces.spelling_of(state.request.prompt_token_ids.data)


def trusted_template(request: _HasTemplate, settings: ServerSettings) -> str | None:
    template = request.chat_template or (request.chat_template_kwargs or {}).get("chat_template")
    if template and not settings.trust_request_chat_template:
        raise InvalidRequestError(
            "chat_template is refused: this server runs no template that comes with a request. "
            "Leave it out, or start the server with --trust-request-chat-template.",
            "chat_template",
        )
    return template or None


def chat_of(request: ChatRequest | TokenizeRequest, settings: ServerSettings) -> Chat:
    continues = bool(request.continue_final_message)
    adds_prompt = request.add_generation_prompt
    options = ChatOptions(
        chat_template=trusted_template(request, settings),
        documents=request.documents,
        add_generation_prompt=not continues if adds_prompt is None else adds_prompt,
        continue_final_message=continues,
        chat_template_kwargs=request.chat_template_kwargs,
        tools=request.tools,
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        reasoning_effort=request.reasoning_effort,
        mm_processor_kwargs=request.mm_processor_kwargs,
        media_io_kwargs=request.media_io_kwargs,
    )
    return Chat(request.messages, options)


def _check_streaming(request: CompletionRequest | ChatRequest) -> None:
    if request.return_progress and not request.stream:
        raise InvalidRequestError("return_progress needs stream to be true.", "return_progress")
    options = request.stream_options
    if not request.stream and options and (options.include_usage or options.continuous_usage_stats):
        raise InvalidRequestError("stream_options needs stream to be true.", "stream_options")
    if request.stream and request.prompt_logprobs:
        raise InvalidRequestError(
            "prompt_logprobs has no place in a stream. Set stream to false.", "prompt_logprobs"
        )


def _max_tokens(request: CompletionRequest | ChatRequest) -> int | None:
    return max_tokens_of(request, ("max_completion_tokens", "max_tokens"), 0)


def _check_min_tokens(wanted: int, built: EngineRequest) -> None:
    """Unlike `max_tokens`, it is a demand."""
    room = built.params.min_tokens
    if wanted > room:
        raise InvalidRequestError(
            f"min_tokens is {wanted:,}, but a prompt of {len(built.prompt_token_ids):,} tokens "
            f"leaves room for {room:,}. Shorten the prompt or lower min_tokens.",
            "min_tokens",
        )


def _check_thinking_budget(form: ReplyForm, budget: int | None, params: SamplingParams) -> None:
    """Thinking cannot be cut short, so a budget is taken only if the reply cannot pass it."""
    if budget is None or checked_integer("thinking_token_budget", budget, -1) == -1:
        return
    if form.thinking is not None and (params.max_tokens is None or params.max_tokens > budget):
        raise InvalidRequestError(
            f"thinking_token_budget is {budget:,}, but only max_tokens can limit this model's "
            "thinking. Leave it out, or set reasoning_effort.",
            "thinking_token_budget",
        )


def _chat_fields(request: ChatRequest) -> dict[str, Any]:
    if request.top_logprobs is not None:
        checked_integer("top_logprobs", request.top_logprobs, -1)
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    logprobs = (request.top_logprobs or 0) if request.logprobs else None
    return {"max_tokens": _max_tokens(request), "logprobs": logprobs}


def _completion_fields(request: CompletionRequest, model: ServedModel) -> dict[str, Any]:
    fields: dict[str, Any] = {"max_tokens": _max_tokens(request), "logprobs": request.logprobs}
    if fields["max_tokens"] is None:
        default = model.inputs.default_fields.get("max_tokens", DEFAULT_COMPLETION_TOKENS)
        fields["max_tokens"] = min(default, DEFAULT_COMPLETION_TOKENS)
    if request.echo and request.logprobs is not None:
        listed = checked_integer("prompt_logprobs", request.prompt_logprobs or 0, -1)
        counts = (checked_integer("logprobs", request.logprobs, -1), listed)
        fields["prompt_logprobs"] = -1 if -1 in counts else max(counts)
    return fields


def _sampling_params(
    request: CompletionRequest | ChatRequest, model: ServedModel, own_fields: dict[str, Any]
) -> SamplingParams:
    fields = {name: getattr(request, name) for name in SamplingFields.__struct_fields__}
    fields["structured_outputs"] = structured_outputs_of(request)
    return model.inputs.sampling_params(**(fields | own_fields))


def _split_prompts(prompt: str | list[Any]) -> list[Any]:
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [prompt]
    check_count("prompt", len(prompt), MAX_PROMPTS)
    return prompt


def _beam(request: CompletionRequest | ChatRequest, params: SamplingParams) -> BeamSpec | None:
    if request.use_beam_search:
        width = params.n if request.best_of is None else request.best_of
        penalty = 1.0 if request.length_penalty is None else request.length_penalty
        return BeamSpec(checked_integer("best_of", width, params.n), penalty)
    if request.best_of not in (None, 1, params.n):
        raise refusal("best_of", "equal to n unless use_beam_search is true", request.best_of)
    return None


def _check_fan_out(num_prompts: int, params: SamplingParams, beam: BeamSpec | None) -> None:
    if num_prompts == 1:
        return
    sequences = num_prompts * (params.n if beam is None else beam.width)
    if sequences > MAX_CHOICES:
        raise InvalidRequestError(
            f"{num_prompts:,} prompts times n make {sequences:,} sequences; the limit is "
            f"{MAX_CHOICES:,}. Split the request.",
            "n",
        )
    copied = copy.copy(params)
    copied.structured_outputs = None  # its grammar is charged when the request is admitted
    copied_bytes = (num_prompts - 1) * len(msgspec.msgpack.encode(copied))
    if copied_bytes > MAX_COPIED_BYTES:
        raise InvalidRequestError(
            f"the sampling fields, once for each of {num_prompts:,} prompts, come to "
            f"{copied_bytes:,} bytes; the limit is {MAX_COPIED_BYTES:,}. Split the request.",
            "prompt",
        )
