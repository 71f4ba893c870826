"""`LLM`: a model in this process, with the methods of vLLM's class of that name."""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from ebbtide.chat.formatter import ChatOptions
from ebbtide.chat.messages import is_batch_of_conversations
from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.core import EngineCore
from ebbtide.inputs import PromptType
from ebbtide.io.logs import configure_logging
from ebbtide.llm.arguments import (
    adapters_of,
    as_list_of_prompts,
    inputs_of,
    notice_named_adapters,
    with_processor_kwargs,
)
from ebbtide.llm.calls import Calls
from ebbtide.llm.pooling_methods import PoolingMethods
from ebbtide.llm.progress import Progress, with_progress
from ebbtide.lora.request import LoRARequest
from ebbtide.metrics.names import snapshot
from ebbtide.metrics.profiling import show_profile
from ebbtide.models.build import fetch_model
from ebbtide.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    RequestOutput,
)
from ebbtide.request import AdapterRef, BeamSpec
from ebbtide.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams
from ebbtide.serving.inputs.chat_plan import Chat
from ebbtide.serving.models import ServedModel, load_text
from ebbtide.serving.request_outputs import OutputCollector
from ebbtide.serving.tasks import check_task
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.types.checks import checked_integer, refusal
from ebbtide.types.errors import SettingsError
from ebbtide.types.metrics import Metric

Conversation: TypeAlias = Sequence[Mapping[str, Any]]
# One for all the prompts, or one each. None is the base model.
Adapters: TypeAlias = LoRARequest | Sequence[LoRARequest | None] | None

_PLACE = "At index {} of the batch: "


class LLM(PoolingMethods):
    """Loads `model`, a hub id or a folder. The keywords are the flags of `ebbtide serve`.

    Calls from several threads run together in one batch. A call that is refused queues nothing, and
    one that is interrupted aborts its own requests; the LLM stays usable after both.
    """

    def __init__(self, model: str | os.PathLike[str], **keywords: Any) -> None:
        configure_logging()
        self._load(EngineSettings.from_keywords(model=model, **keywords))

    @classmethod
    def from_settings(cls, settings: EngineSettings) -> Self:
        llm = cls.__new__(cls)
        llm._load(settings)
        return llm

    def _load(self, settings: EngineSettings) -> None:
        notice_named_adapters(settings)
        core = EngineCore.for_models([settings])
        try:
            files = fetch_model(settings.model)
            with ThreadPoolExecutor(1, "ebbtide-tokenizer") as beside:
                text = beside.submit(load_text, settings, files)
                resolved = core.add_model(settings.names[0], settings, files)
            self._model = model = ServedModel(text.result(), resolved)
            core.set_vocabulary(model.name, model.inputs.vocabulary)
        except BaseException:
            core.close()
            raise
        self._following = threading.Lock()
        self._new_request_id = itertools.count().__next__
        self._calls = Calls(core, model.name)
        self._client = self._calls.client
        # Nothing on the engine's thread refers to this object, so `del` ends it.
        self._finalizer = weakref.finalize(self, self._client.close)

    def close(self) -> None:
        """Gives back all memory and threads. Calls still running raise `EngineDeadError`."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt and its output together."""
        return self._model.limits.max_model_len

    @property
    def settings(self) -> dict[str, Any]:
        """Every keyword's value as it is in effect, the preset's included, without secrets."""
        return self._model.settings.public()

    def get_tokenizer(self) -> Tokenizer:
        if self._model.inputs.tokenizer is None:
            raise SettingsError("This LLM was loaded without a tokenizer.")
        return self._model.inputs.tokenizer

    def get_default_sampling_params(self, **fields: Any) -> SamplingParams:
        """What a call without `sampling_params` uses: the generation config's values.

        Keywords that are not None replace them.
        """
        return self._model.inputs.sampling_params(**fields)

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: Progress = True,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        lora_request: Adapters = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Returns an output for each prompt, in order. Settings are one for all, or one each."""
        listed = as_list_of_prompts(prompts)
        listed = [with_processor_kwargs(prompt, mm_processor_kwargs) for prompt in listed]
        requests = self._prepare(
            listed, sampling_params, lora_request, priority, tokenization_kwargs
        )
        return self._collect(requests, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: Progress = True,
        *,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: Literal["auto", "string", "openai"] = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        lora_request: Adapters = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them.

        With tools, or a model that thinks, each choice is a `ChatOutput`.
        """
        options = ChatOptions(
            chat_template=chat_template,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
            chat_template_content_format=chat_template_content_format,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        conversations = list(messages) if is_batch_of_conversations(messages) else [messages]
        chats = [Chat(conversation, options) for conversation in conversations]
        requests = self._prepare(
            chats, sampling_params, lora_request, priority, tokenization_kwargs
        )
        return self._collect(requests, use_tqdm)

    def stream(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Yields what is new after each step. Closing the generator aborts the request."""
        kind = RequestOutputKind.DELTA
        return self._stream(self._prepare([prompt], sampling_params, lora_request, kind=kind))

    def stream_chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **options: Any,
    ) -> Generator[RequestOutput, None, None]:
        """`stream` for one conversation. The keywords are `chat`'s that concern the template."""
        chat = Chat(messages, ChatOptions(**options))
        kind = RequestOutputKind.DELTA
        return self._stream(self._prepare([chat], sampling_params, lora_request, kind=kind))

    def count_chat_tokens(self, messages: Conversation, **options: Any) -> int:
        """The length of the prompt that `stream_chat` would make, even if it is too long."""
        check_task(self._model, "generate")
        return len(self._model.inputs.chat_token_ids(Chat(messages, ChatOptions(**options))))

    def beam_search(
        self,
        prompts: PromptType | Iterable[PromptType],
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: Progress = False,
        concurrency_limit: int | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """Returns the `beam_width` best continuations of each prompt."""
        if not isinstance(params, BeamSearchParams):
            raise refusal("params", "a BeamSearchParams", params)
        each_beam = params.to_sampling_params()
        each_beam.logprobs = 0
        beam = BeamSpec(params.beam_width, params.length_penalty)
        listed = as_list_of_prompts(prompts)
        requests = self._prepare(listed, each_beam, lora_request, priority, beam=beam)
        at_once = len(requests) or 1
        if concurrency_limit is not None:
            at_once = checked_integer("concurrency_limit", concurrency_limit, 1)
        return [
            BeamSearchOutput(list(self._beams(output)))
            for start in range(0, len(requests), at_once)
            for output in self._collect(requests[start : start + at_once], use_tqdm)
        ]

    @property
    def supported_tasks(self) -> tuple[str, ...]:
        """Either "generate", or pooling tasks and perhaps "score"."""
        return self._model.tasks

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Forgets every cached prefix. It succeeds beside running requests, with no keyword."""
        return bool(self._client.call("reset_prefix_cache"))

    def get_metrics(self) -> list[Metric]:
        """The engine's gauges and counters, with the acceptance of drafts, under vLLM's names."""
        [(name, model)] = self._client.call("stats").models.items()
        return snapshot(name, model.engine)

    def sleep(self, level: int = 1, mode: Literal["abort", "wait", "keep"] = "abort") -> None:
        """Gives back the memory of the weights and the KV cache; level 0 only pauses.

        `mode` is for the requests that streams and other threads have open.
        """
        self._client.call("sleep", level, mode)

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Undoes `sleep`, or the parts of it in `tags`. Returns whether all is awake."""
        is_awake: bool = self._client.call("wake_up", tags and list(tags))
        self._follow_files()
        return is_awake

    def start_profile(self, profile_prefix: str | None = None) -> None:
        """The trace's file name will begin with `profile_prefix`."""
        self._client.call("start_profile", profile_prefix)

    def stop_profile(self, directory: str | os.PathLike[str] | None = None) -> Path:
        """Prints where the time went, and returns the trace that it wrote in `directory`.

        That is by default `profile_result_dir`, or else the working directory.
        """
        folder = os.fspath(directory or self._model.settings.profile.folder or ".")
        return show_profile(*self._client.call("stop_profile", folder))

    def _follow_files(self) -> None:
        """Loads the tokenizer and the limits again if the engine has taken up new files."""
        with self._following:
            old, client = self._model, self._client
            if (stamps := old.changed_stamps(client.core.text_version(old.name))) is None:
                return
            new = old.after_check(client.call("check_files", old.name), stamps)
            if new is not old:
                client.call("set_vocabulary", new.name, new.inputs.vocabulary, new.text_version)
                self._model = new

    def _prepare(
        self,
        prompts: Sequence[object],
        params: SamplingParams | Sequence[SamplingParams] | None,
        lora_request: Adapters = None,
        priority: int | Sequence[int] | None = None,
        tokenization: Mapping[str, Any] | None = None,
        beam: BeamSpec | None = None,
        kind: RequestOutputKind = RequestOutputKind.FINAL_ONLY,
    ) -> list[OutputCollector]:
        """Checks all of a call's requests, before any is queued."""
        self._follow_files()
        check_task(self._model, "generate")
        processor = self._model.inputs
        given = processor.sampling_params() if params is None else params
        named, adapters = adapters_of(lora_request, len(prompts), self._adapter_for)
        inputs = inputs_of(prompts, given, priority, tokenization, beam, adapters)
        states = processor.process(inputs, self._new_request_id, _PLACE, tries_grammars=True)
        for state in states:
            state.request.params.output_kind = kind
        return [
            OutputCollector(str(state.request_id), state, each)
            for state, each in zip(states, named, strict=True)
        ]

    def _adapter_for(self, request: LoRARequest) -> AdapterRef:
        adapters = self._model.adapters
        if known := adapters.known(request):
            return known
        read = adapters.read(request.lora_name, request.lora_path)
        self._client.call("check_adapter", self._model.name, read.ref)
        return adapters.remember(read)

    def _stream(self, requests: list[OutputCollector]) -> Generator[RequestOutput, None, None]:
        yield from self._calls.run(requests)  # as a method, it keeps this LLM alive while it runs

    def _collect(self, requests: list[OutputCollector], use_tqdm: Progress) -> list[RequestOutput]:
        with contextlib.closing(self._calls.run(requests)) as outputs:
            shown = with_progress(outputs, len(requests), use_tqdm) if use_tqdm else outputs
            by_name = {output.request_id: output for output in shown}
        return [by_name[request.name] for request in requests]

    def _beams(self, output: RequestOutput) -> Iterator[BeamSearchSequence]:
        tokenizer = self._model.inputs.tokenizer
        prompt = output.prompt
        if prompt is None and tokenizer is not None:
            prompt = tokenizer.decode(output.prompt_token_ids)
        for beam in output.outputs:
            yield BeamSearchSequence(
                output.prompt_token_ids + beam.token_ids,
                beam.logprobs or [],
                beam.cumulative_logprob or 0.0,
                None if prompt is None else prompt + beam.text,
                beam.finish_reason,
                beam.stop_reason,
            )
