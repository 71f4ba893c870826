"""Turns the arguments of a call to `LLM`, in all the forms that vLLM takes, into checked jobs."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from ebbtide.chat.formatter import ChatOptions
from ebbtide.llm.calls import Job
from ebbtide.request import BeamSpec
from ebbtide.sampling_params import RequestOutputKind, SamplingParams
from ebbtide.serving.inputs.builder import RequestBuilder, Sampling
from ebbtide.serving.inputs.chat_plan import ChatPlan
from ebbtide.serving.inputs.prompts import Prompt
from ebbtide.serving.output_processor import RequestState
from ebbtide.types.checks import checked_flag, checked_integer, is_list, refusal
from ebbtide.types.errors import InvalidRequestError

# One for all the prompts, one for each, or the model's defaults.
GivenParams: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
Encoder: TypeAlias = Callable[[object, SamplingParams], Prompt]


class JobMaker:
    """One model's. Any thread may use it."""

    def __init__(self, builder: RequestBuilder) -> None:
        self._builder = builder
        self._request_ids = itertools.count()

    def for_builder(self, builder: RequestBuilder) -> "JobMaker":
        """For the model's new files. Its requests go on with this one's numbers."""
        maker = JobMaker(builder)
        maker._request_ids = self._request_ids
        return maker

    def plan_chats(
        self,
        conversations: Sequence[object],
        options: ChatOptions,
        sampling_params: GivenParams,
    ) -> tuple[list[ChatPlan], list[SamplingParams]]:
        plans, all_params = [], []
        for index, params in enumerate(self._params_for_each(sampling_params, len(conversations))):
            try:
                plans.append(self._builder.chats.plan(conversations[index], options))
                all_params.append(plans[-1].sampling_params(params))
            except InvalidRequestError as error:
                raise _placed(error, index, len(conversations)) from None
        return plans, all_params

    def encoder(self, tokenization: Mapping[str, Any] | None, is_chat: bool = False) -> Encoder:
        """How one call turns each of its prompts into token ids."""
        options = dict(tokenization or {})
        add_special_tokens = options.pop("add_special_tokens", not is_chat)
        keep = options.pop("truncate_prompt_tokens", None)
        max_length = options.pop("max_length", None)
        if checked_flag("truncation", options.pop("truncation", False)):
            keep = -1 if max_length is None else checked_integer("max_length", max_length, 1)
        elif max_length is not None:
            raise InvalidRequestError("max_length needs truncation=True.", "max_length")
        if options:
            wanted = "add_special_tokens, truncate_prompt_tokens, truncation or max_length"
            raise refusal("tokenization_kwargs", wanted, next(iter(options)))
        builder = self._builder

        def encode(prompt: object, params: SamplingParams) -> Prompt:
            truncation = params.truncate_prompt_tokens if keep is None else keep
            return builder.prompts.encode(prompt, add_special_tokens, truncation, params.max_tokens)

        return encode

    def jobs(
        self,
        inputs: Sequence[object],
        encode: Encoder,
        sampling_params: GivenParams,
        priority: int | Sequence[int] | None = None,
        beam: BeamSpec | None = None,
        streamed: bool = False,
    ) -> list[Job]:
        """Checks all of a call's requests, before any is queued."""
        all_params = self._params_for_each(sampling_params, len(inputs))
        priorities = _one_each("priority", 0 if priority is None else priority, len(inputs))
        kind = RequestOutputKind.DELTA if streamed else RequestOutputKind.FINAL_ONLY
        checked: dict[int, Sampling] = {}  # by identity: a batch mostly shares its settings
        jobs = []
        for index, (given, params) in enumerate(zip(inputs, all_params, strict=True)):
            try:
                if id(params) not in checked:
                    checked[id(params)] = self._builder.check_sampling(params, beam)
                sampling = checked[id(params)]
                prompt = encode(given, sampling.params)
                request = self._builder.combine(
                    next(self._request_ids),
                    prompt,
                    sampling,
                    clip_max_tokens=True,
                    priority=priorities[index],
                )
            except InvalidRequestError as error:
                raise _placed(error, index, len(inputs)) from None
            request.params.output_kind = kind
            state = RequestState(request, prompt.text, self._builder.pieces)
            jobs.append(Job(str(request.request_id), state))
        return jobs

    def _params_for_each(self, given: GivenParams, count: int) -> Sequence[SamplingParams]:
        if given is None:
            given = self._builder.sampling_params()
        all_params = _one_each("sampling_params", given, count)
        for params in all_params:
            if not isinstance(params, SamplingParams):
                raise refusal("sampling_params", "a SamplingParams or a list of them", params)
        return all_params


def as_list_of_prompts(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    is_one_list_of_ids = bool(listed) and not isinstance(listed[0], Iterable | None)
    return [listed] if is_one_list_of_ids else listed


def refuse_unsupported(lora_request: object, mm_processor_kwargs: object = None) -> None:
    adapters = lora_request if is_list(lora_request) else [lora_request]
    if any(adapter is not None for adapter in adapters):
        raise InvalidRequestError(
            "lora_request is not supported. Merge the adapter into the model.", "lora_request"
        )
    if mm_processor_kwargs:
        raise InvalidRequestError(
            "mm_processor_kwargs is not supported: models take only text.", "mm_processor_kwargs"
        )


def _one_each(name: str, value: object, count: int) -> Sequence[Any]:
    if not is_list(value):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(
            f"{name} has {len(value):,} entries for {count:,} prompts. Give one, or one each.", name
        )
    return list(value)


def _placed(error: InvalidRequestError, index: int, count: int) -> InvalidRequestError:
    place = f"At index {index} of the batch: " if count > 1 else ""
    return InvalidRequestError(f"{place}{error}", error.param)
