"""`AsyncLLMEngine`: the engine in a child process, for an asyncio service of one's own."""

import contextlib
import os
import time
import weakref
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from ebbtide.config.engine import EngineSettings, by_name
from ebbtide.config.lora import MAX_ADAPTERS
from ebbtide.config.server import ServerSettings
from ebbtide.engine.arg_utils import EngineArgs
from ebbtide.engine_core.process import EngineProcess
from ebbtide.inputs import PromptType
from ebbtide.io.logs import configure_logging
from ebbtide.llm import pooling
from ebbtide.llm.arguments import notice_named_adapters
from ebbtide.lora.request import LoRARequest
from ebbtide.metrics.profiling import show_profile
from ebbtide.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from ebbtide.pooling_params import PoolingParams
from ebbtide.request import AdapterRef
from ebbtide.sampling_params import RequestOutputKind, SamplingParams
from ebbtide.serving.async_llm import AsyncLLM
from ebbtide.serving.generation import ONLY_AT_THE_END, Generation
from ebbtide.serving.inputs.processor import RequestInput
from ebbtide.serving.models import ServedModel
from ebbtide.serving.pooling.calls import PoolingCall
from ebbtide.serving.pooling.results import PoolingFailedError
from ebbtide.serving.request_outputs import OutputCollector
from ebbtide.serving.tasks import check_task
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.types.checks import refusal
from ebbtide.types.errors import SettingsError

__all__ = ["AsyncLLMEngine"]


@dataclass(eq=False)
class _Call:
    """One request, which `abort` can find while its prompt is still being tokenised."""

    generation: Generation | None = None
    pooling: PoolingCall | None = None
    aborted: bool = False


class AsyncLLMEngine:
    """Make one with `from_engine_args`, inside an event loop or before it starts.

    Use it from one event loop at a time. Its queue has no bound.
    """

    def __init__(self, settings: EngineSettings) -> None:
        notice_named_adapters(settings)
        self._async_llm = AsyncLLM(EngineProcess(by_name([settings]), serving=False), [settings])
        self._client = self._async_llm.client
        self._profile_folder = settings.profile.folder or "."
        self._calls: dict[str, list[_Call]] = {}  # by request id, which need not be unique
        self._lora_ids: dict[int, None] = {}  # the one that was named longest ago is first
        self._finalizer = weakref.finalize(self, self._client.close)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, *, usage_context: object = None) -> Self:
        """Returns once the model is loaded. `usage_context` is for vLLM's usage reports: unused."""
        configure_logging()
        return cls(engine_args.to_settings())

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as `sampling_params.output_kind` says; a slow reader gets them merged.

        Closing the generator, or cancelling the task that reads it, aborts the request.
        """
        if not isinstance(sampling_params, SamplingParams):
            raise refusal("sampling_params", "a SamplingParams", sampling_params)
        self._client.check_alive()
        with self._abortable(request_id) as call:
            params, adapter = sampling_params.clone(), None
            if lora_request is not None:
                adapter = await self._adapter_for(lora_request)
            generation = await self._prepare(
                RequestInput(prompt, params, None, priority, adapter=adapter)
            )
            call.generation = generation
            outputs = OutputCollector(request_id, generation.states[0], lora_request)
            with self._async_llm.budget.open() as account:
                async with self._async_llm.running(generation, account):
                    if call.aborted:
                        self._async_llm.abort(generation)
                    while not generation.is_over:
                        await generation.updates()
                        if output := outputs.take():
                            yield output

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        *,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_name: str | None = None,
        lora_request: None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Yields one output, as `LLM.encode` makes it, or none if the request is aborted."""
        pooling.refuse_adapter(lora_request)
        options = pooling.options_of(
            pooling_params, None, tokenization_kwargs, prompt_name, priority
        )
        arrival, async_llm = time.monotonic(), self._async_llm
        self._client.check_alive()
        with self._abortable(request_id) as call, async_llm.budget.open() as account:
            await async_llm.follow_files()
            model, number = self._model, async_llm.new_request_id()
            check_task(model, options.params.task or "pooling")
            state = await async_llm.workers.run(
                _text_length(prompt),
                lambda: model.pooling.process([prompt], options, number, "prompt"),
            )
            if call.aborted:
                return
            token_ids = state.request.token_ids.tolist()
            call.pooling = PoolingCall(model, [state], arrival)
            try:
                await async_llm.pooling.run(call.pooling, account)
            except PoolingFailedError:
                if call.aborted:
                    return
                raise
        rows = state.all_rows()
        result = PoolingOutput(rows if state.is_per_token else rows[0])
        yield PoolingRequestOutput(request_id, result, token_ids)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """A `generate` yields a last output with the reason "abort". Unknown ids are ignored."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            for call in self._calls.get(name, ()):
                call.aborted = True
                if call.generation is not None:
                    self._async_llm.abort(call.generation)
                if call.pooling is not None:
                    call.pooling.fail(PoolingFailedError("the request was aborted."))

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Fetches and checks an adapter ahead of its first request, which loads it."""
        await self._adapter_for(lora_request)
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        """Returns whether it was listed. Its open requests go on, and it is unloaded once idle."""
        was_listed = lora_id in self._lora_ids
        self._lora_ids.pop(lora_id, None)
        return was_listed

    async def list_loras(self) -> set[int]:
        """The ids that were added, or named by a request, and not removed since."""
        return set(self._lora_ids)

    def get_tokenizer(self) -> Tokenizer:
        if self._model.inputs.tokenizer is None:
            raise SettingsError("This engine was loaded without a tokenizer.")
        return self._model.inputs.tokenizer

    async def get_supported_tasks(self) -> tuple[str, ...]:
        return self._model.tasks

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._model.inputs.tokenizer

    @property
    def max_model_len(self) -> int:
        return self._model.limits.max_model_len

    def get_num_unfinished_requests(self) -> int:
        return self._model.num_open_requests

    @property
    def is_running(self) -> bool:
        return self._client.death is None

    @property
    def errored(self) -> bool:
        return not self.is_running

    async def check_health(self) -> None:
        """Raises EngineDeadError if the engine is dead or stuck, or cannot load its model."""
        await self._async_llm.check_health(ServerSettings.stall_timeout)

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Forgets every cached prefix. It succeeds beside running requests, with no keyword."""
        return bool(await self._client.call("reset_prefix_cache"))

    async def sleep(self, level: int = 1, mode: Literal["abort", "wait", "keep"] = "abort") -> None:
        await self._async_llm.sleep(level, mode)

    async def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Returns whether all is awake."""
        is_awake: bool = await self._client.call("wake_up", tags and list(tags))
        await self._async_llm.follow_files()
        return is_awake

    async def is_sleeping(self) -> bool:
        return await self._async_llm.is_sleeping()

    async def start_profile(self, profile_prefix: str | None = None) -> None:
        await self._async_llm.start_profile(profile_prefix)

    async def stop_profile(self, directory: str | os.PathLike[str] | None = None) -> Path:
        """As `LLM.stop_profile`."""
        folder = Path(directory or self._profile_folder).expanduser().absolute()
        return show_profile(*await self._async_llm.stop_profile(str(folder)))

    def shutdown(self) -> None:
        """Ends the engine's process. Open requests raise EngineDeadError."""
        self._finalizer()

    @property
    def _model(self) -> ServedModel:
        [model] = self._async_llm.models.values()
        return model

    @contextlib.contextmanager
    def _abortable(self, request_id: str) -> Iterator[_Call]:
        call = _Call()
        calls = self._calls.setdefault(request_id, [])
        calls.append(call)
        try:
            yield call
        finally:
            calls.remove(call)
            if not calls:
                del self._calls[request_id]

    async def _adapter_for(self, request: LoRARequest) -> AdapterRef:
        adapter = await self._async_llm.adapter_for(self._model, request)
        self._lora_ids.pop(request.lora_int_id, None)
        self._lora_ids[request.lora_int_id] = None
        if len(self._lora_ids) > MAX_ADAPTERS:
            del self._lora_ids[next(iter(self._lora_ids))]
        return adapter

    async def _prepare(self, given: RequestInput) -> Generation:
        arrival, async_llm = time.monotonic(), self._async_llm
        await async_llm.follow_files()
        model, kind = self._model, given.params.output_kind
        check_task(model, "generate")
        states = await async_llm.workers.run(
            _text_length(given.prompt),
            lambda: model.inputs.process([given], async_llm.new_request_id),
        )
        interval = ONLY_AT_THE_END if kind is RequestOutputKind.FINAL_ONLY else 1
        return Generation(model, states, interval, arrival)


def _text_length(prompt: object) -> int:
    text = prompt.get("prompt") if isinstance(prompt, dict) else prompt
    return len(text) if isinstance(text, str) else 0
