"""Turns the arguments of a call to `LLM`, in all the forms that vLLM takes, into inputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ebbtide.config.engine import EngineSettings
from ebbtide.lora.request import LoRARequest
from ebbtide.request import AdapterRef, BeamSpec
from ebbtide.sampling_params import SamplingParams
from ebbtide.serving.inputs.processor import RequestInput
from ebbtide.types.checks import checked_flag, checked_integer, is_list, refusal
from ebbtide.types.errors import InvalidRequestError


def inputs_of(
    prompts: Sequence[object],
    sampling_params: SamplingParams | Sequence[SamplingParams],
    priority: int | Sequence[int] | None,
    tokenization: Mapping[str, Any] | None,
    beam: BeamSpec | None,
    adapters: Sequence[AdapterRef | None],
) -> list[RequestInput]:
    add_special_tokens, keep = read_tokenization(tokenization)
    all_params = one_each("sampling_params", sampling_params, len(prompts))
    for params in all_params:
        if not isinstance(params, SamplingParams):
            raise refusal("sampling_params", "a SamplingParams or a list of them", params)
    priorities = one_each("priority", 0 if priority is None else priority, len(prompts))
    return [
        RequestInput(prompt, params, beam, rank, None, add_special_tokens, keep, adapter=adapter)
        for prompt, params, rank, adapter in zip(
            prompts, all_params, priorities, adapters, strict=True
        )
    ]


def read_tokenization(tokenization: Mapping[str, Any] | None) -> tuple[bool | None, int | None]:
    """Returns `add_special_tokens` and `truncate_prompt_tokens`, unchecked."""
    options = dict(tokenization or {})
    add_special_tokens = options.pop("add_special_tokens", None)
    keep = options.pop("truncate_prompt_tokens", None)
    max_length = options.pop("max_length", None)
    if checked_flag("truncation", options.pop("truncation", False)):
        keep = -1 if max_length is None else checked_integer("max_length", max_length, 1)
    elif max_length is not None:
        raise InvalidRequestError("max_length needs truncation=True.", "max_length")
    if options:
        wanted = "add_special_tokens, truncate_prompt_tokens, truncation or max_length"
        raise refusal("tokenization_kwargs", wanted, next(iter(options)))
    return add_special_tokens, keep


def adapters_of(
    lora_request: object, num_prompts: int, find: Callable[[LoRARequest], AdapterRef]
) -> tuple[Sequence[LoRARequest | None], list[AdapterRef | None]]:
    """What each prompt was given, and its adapter. Each object is looked up once."""
    requests = one_each("lora_request", lora_request, num_prompts)
    distinct = {id(each): each for each in requests if each is not None}
    found = {key: find(each) for key, each in distinct.items()}
    return requests, [found.get(id(each)) for each in requests]


def notice_named_adapters(settings: EngineSettings) -> None:
    if settings.lora.lora_modules:
        settings.notice("lora_modules", "only a server or a batch job picks an adapter by its name")


def as_list_of_prompts(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    is_one_list_of_ids = bool(listed) and not isinstance(listed[0], Iterable | None)
    return [listed] if is_one_list_of_ids else listed


def with_processor_kwargs(prompt: object, kwargs: Mapping[str, Any] | None) -> object:
    """A prompt's own come first."""
    if kwargs is None or not isinstance(prompt, Mapping) or prompt.get("mm_processor_kwargs"):
        return prompt
    return {**prompt, "mm_processor_kwargs": kwargs}


def one_each(name: str, value: object, count: int) -> Sequence[Any]:
    if not is_list(value):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(
            f"{name} has {len(value):,} entries for {count:,} prompts. Give one, or one each.", name
        )
    return list(value)
