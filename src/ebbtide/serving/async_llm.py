"""Connects callers on an event loop with the engine's process, for HTTP and `AsyncLLMEngine`."""

import asyncio
import contextlib
import itertools
import time
from array import array
from collections.abc import AsyncIterator, Callable, Sequence

import msgspec

from ebbtide.config.engine import EngineSettings, by_name
from ebbtide.config.lora import MAX_ADAPTERS
from ebbtide.engine_core import messages
from ebbtide.engine_core.process import EngineProcess
from ebbtide.engine_core.socket_client import SocketClient
from ebbtide.lora.request import LoRARequest
from ebbtide.memory.plan import tokenizer_loading_bytes
from ebbtide.metrics.profiling import MAX_SPANS
from ebbtide.request import AdapterRef, StepOutputs
from ebbtide.serving.adapters import ReadAdapter
from ebbtide.serving.following import FileFollower
from ebbtide.serving.generation import Generation
from ebbtide.serving.grammars import GrammarGate
from ebbtide.serving.memory import sizes
from ebbtide.serving.memory.account import Account, Spare
from ebbtide.serving.memory.budget import RequestBudget
from ebbtide.serving.memory.leasing import Leaseholder
from ebbtide.serving.memory.spool import SpoolFolder
from ebbtide.serving.memory.workers import Workers
from ebbtide.serving.models import (
    NoModelError,
    ServedModel,
    UnknownModelError,
    listed_names,
    load_text,
)
from ebbtide.serving.output_processor import OutputProcessor, RequestState
from ebbtide.serving.pooling.calls import PoolingCalls
from ebbtide.serving.tasks import Task, check_task, only_model_for
from ebbtide.types.errors import EngineDeadError, InvalidRequestError, SettingsError

# A check of health waits this long for the step in progress, and then goes by the state before it.
_FRESH_STATS_SECONDS = 0.25
_PROFILE_WRITING_BYTES = 128 * MAX_SPANS  # a few tracks, and the copies of one on its way there


class AsyncLLM:
    """Construction loads the tokenizers and waits for the engine, or else ends its process."""

    def __init__(
        self,
        process: EngineProcess,
        models: Sequence[EngineSettings],
        shared: EngineSettings | None = None,
    ) -> None:
        """`shared` has the process's settings, if there is no model to."""
        # By first name. Replaced rather than changed, because worker threads read it.
        self.models: dict[str, ServedModel] = {}
        try:
            texts = {name: load_text(settings) for name, settings in by_name(models).items()}
            self.client = SocketClient(process, self._take_outputs, self._notice_death)
            for name, text in texts.items():
                self._offer(ServedModel(text, self.client.models[name]))
        except BaseException:
            process.close()
            raise
        self.may_have_no_model = False  # and be healthy, since they come on demand
        self.on_death: Callable[[], None] = lambda: None
        self.new_request_id = itertools.count().__next__  # safe in any thread
        self._is_limited = process.is_serving
        self.budget = RequestBudget.fixed()
        if self._is_limited:
            lease = Leaseholder(self.client.lease, lambda n: self.client.send(messages.AskLease(n)))
            self.budget = RequestBudget(lease, SpoolFolder((shared or models[0]).cache.swap_dir))
        self.workers = Workers(self.budget)
        self.pooling = PoolingCalls(self.client, self._spare_for)
        self._grammars = GrammarGate(self.budget)
        self._follower = FileFollower(self.client, self.budget, self._replace)
        self._outputs = OutputProcessor()
        # By request id: those that count as open, sent to the engine or not yet.
        self._open: dict[int, tuple[Generation, RequestState]] = {}
        self._spans: array[int] | None = None  # while a profile is recorded: start, end, ...

    async def follow_files(self) -> None:
        await self._follower.catch_up(self.models.values())

    async def check_health(self, stall_timeout: float) -> None:
        """Raises EngineDeadError. A model that is asleep or unloaded counts as able to answer."""
        client = self.client
        client.attach()
        client.check_progress(stall_timeout)
        if any(model.engine.num_running for model in client.stats.models.values()):
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FRESH_STATS_SECONDS):
                await self.follow_files()
                await client.call("stats")
        failures = [model.failure for model in client.stats.models.values()]
        if all(failures) and not self.may_have_no_model:
            # The causes name paths, and this route needs no key.
            reason = (
                "The log and the reply to a request say why." if failures else "None is served."
            )
            raise EngineDeadError(f"no model can answer. {reason}")

    def model_named(self, name: str | None) -> ServedModel:
        """Whatever its tasks. An adapter's name gives its base model."""
        return self.resolve(name, None)[0]

    def resolve(
        self, name: str | None, task: Task | None = "generate"
    ) -> tuple[ServedModel, AdapterRef | None]:
        """What a request's `model` means. It needs none if one has the task. For any thread."""
        # What a request without a name means must not depend on which requests came before.
        models = [each for each in self.models.values() if name or not each.is_on_demand]
        if models and not name and task is not None:
            return only_model_for(task, models), None
        for model in models:
            is_meant = name in model.names or (not name and len(models) == 1)
            adapter = None if is_meant or not name else model.adapters.named.get(name)
            if is_meant or adapter:
                if task is not None:
                    check_task(model, task, models)
                model.last_asked = time.monotonic()
                return model, adapter
        offered = listed_names([name for model in models for name in model.names])
        if name and any(model.adapters.named for model in models):
            offered += ", and the adapters that /v1/models lists"
        if not name and models:
            raise InvalidRequestError(f"model is required. This server has {offered}.", "model")
        raise NoModelError(name, offered)

    @contextlib.asynccontextmanager
    async def running(
        self, generation: Generation, account: Account, most_queued: int | None = None
    ) -> AsyncIterator[None]:
        """Sends a generation to the engine's queue, or refuses it. Leaving the block aborts it."""
        self.client.attach()
        self.client.check_alive()
        model = generation.model
        if most_queued is not None:
            generation.queue_weight = model.queue_weight(generation.num_sequences, most_queued)
        generation.account = account
        account.charge("input", generation.front_bytes)
        model.num_open_sequences += generation.queue_weight
        model.num_open_requests += len(generation.states)
        self._open.update((state.request_id, (generation, state)) for state in generation.states)
        try:
            await self._submit(generation)
            yield
        finally:
            self._discard(generation)

    def abort(self, generation: Generation) -> None:
        """Its open choices finish with "abort"."""
        for state in self._discard(generation):
            state.end("abort")
            generation.announce(state)

    def fail_all(self, reason: str) -> None:
        for generation, _ in self._open.values():
            generation.fail(EngineDeadError(reason))
        self.pooling.fail_all(reason)

    async def add_model(self, settings: EngineSettings, on_demand: bool = False) -> ServedModel:
        """Calls that add and remove models must not overlap."""
        from ebbtide.lora.locate import locate_adapter
        from ebbtide.models.build import fetch_model  # the models' code would slow the start

        [name] = by_name([settings])
        wanted = [*settings.names, *(module.name for module in settings.lora.modules)]
        if taken := next(filter(self._is_served, wanted), None):
            raise SettingsError(
                f"two models would be served as {taken!r}. Give the added one its own "
                "served-model-name."
            )
        # Downloading here keeps the wait out of the step loop.
        await asyncio.to_thread(fetch_model, settings.model)
        if (speculation := settings.speculation.chosen()) and speculation.model:
            await asyncio.to_thread(fetch_model, speculation.draft_settings(settings.model))
        for module in settings.lora.modules:
            await asyncio.to_thread(locate_adapter, module.path, settings.model)
        removable = [each.name for each in self.models.values() if each.is_on_demand]
        answer = await self.client.call(
            "add_model_between_steps", name, settings, removable if on_demand else None
        )
        try:
            resolved = msgspec.convert(answer, messages.ResolvedModel)
            async with self.budget.borrowed(tokenizer_loading_bytes(resolved.limits.vocab_size)):
                model = await asyncio.to_thread(lambda: ServedModel(load_text(settings), resolved))
        except BaseException:
            self.client.tell("remove_model", name)
            raise
        model.is_on_demand = on_demand
        self._offer(model)
        return model

    async def remove_model(self, model: ServedModel) -> None:
        """Its open requests finish with "abort"."""
        model.removed = True
        self.models = {name: other for name, other in self.models.items() if name != model.name}
        for generation in self._unsent():
            if generation.model is model:
                self.abort(generation)
        await self.client.call("remove_model", model.name)

    async def load_adapter(self, name: str, path: str, base: str | None, replaces: bool) -> None:
        """Offers it under `name`. It must not overlap with another change of models or names."""
        models = [each for each in self.models.values() if each.settings.lora.enable_lora]
        if not models:
            raise InvalidRequestError("this server takes no adapters. Start it with --enable-lora.")
        if len(models) > 1:
            owners = [each for each in models if not base and name in each.adapters.named]
            models = owners or [each for each in models if base in each.names]
        if not models:
            message = "several models take adapters. Name one of them as base_model_name."
            raise InvalidRequestError(message, "base_model_name")
        [model] = models
        if self._is_served(name) and not (replaces and name in model.adapters.named):
            advice = "Choose another name, or replace that adapter with load_inplace"
            message = f"{name!r} has already been loaded. {advice}."
            raise InvalidRequestError(message, "lora_name")
        if len(model.adapters.named) >= MAX_ADAPTERS and name not in model.adapters.named:
            raise InvalidRequestError(f"{model.name} has {MAX_ADAPTERS:,} adapters. Unload one.")
        model.adapters.add_name((await self._checked_adapter(model, name, path)).ref)

    async def unload_adapter(self, name: str) -> None:
        """Its open requests go on, and its memory goes back once it is idle."""
        owners = [model for model in self.models.values() if name in model.adapters.named]
        if not owners:
            raise UnknownModelError(f"no adapter is named {name[:200]!r}.", "lora_name")
        owners[0].adapters.remove_name(name)

    async def adapter_for(self, model: ServedModel, request: LoRARequest) -> AdapterRef:
        if known := model.adapters.known(request):
            return known
        checked = await self._checked_adapter(model, request.lora_name, request.lora_path)
        return model.adapters.remember(checked)

    async def sleep(self, level: int, mode: str) -> None:
        """Returns once the engine is asleep."""
        unsent = self._unsent() if mode == "abort" else set()
        await self.client.call("sleep", level, mode)
        for generation in unsent:
            self.abort(generation)

    async def is_sleeping(self) -> bool:
        await self.client.call("stats")
        return self.client.stats.sleeping

    async def start_profile(self, prefix: str | None = None) -> None:
        await self.client.call("start_profile", prefix)
        self._spans = array("q")

    async def stop_profile(self, directory: str) -> tuple[str, str]:
        """Returns the trace's path, and the table of where the time went."""
        async with self.budget.borrowed(_PROFILE_WRITING_BYTES):
            times = bytes(self._spans or b"")
            path, table = await self.client.call("stop_profile", directory, times)
        self._spans = None
        return path, table

    def _is_served(self, name: str) -> bool:
        return any(
            name in each.names or name in each.adapters.named for each in self.models.values()
        )

    async def _checked_adapter(self, model: ServedModel, name: str, path: str) -> ReadAdapter:
        read = await asyncio.to_thread(model.adapters.read, name, path)
        await self.client.call("check_adapter", model.name, read.ref)
        return read

    def _offer(self, model: ServedModel) -> None:
        vocabulary = model.inputs.vocabulary
        self.client.tell("set_vocabulary", model.name, vocabulary, model.text_version)
        self.models = {**self.models, model.name: model}

    def _replace(self, old: ServedModel, new: ServedModel) -> None:
        if not old.removed:
            old.replaced = True
            self._offer(new)

    async def _submit(self, generation: Generation) -> None:
        """It waits only for its grammar's trial, and for the engine to set its memory aside."""
        model, first = generation.model, generation.states[0]
        if not await generation.unless_aborted(self._grammars.verify(generation)):
            return
        shared = sizes.shared_bytes(first.request, model.name, model.limits)
        advice = "Send fewer prompts, choices or sampling fields"
        if sum(shared.values()) > generation.engine_bytes:
            advice = "Leave out structured output"
        spare = self._spare_for(model)
        await generation.account.claim("engine", generation.engine_bytes, advice, spare, shared)
        self.client.check_alive()
        if first.request_id not in self._open:
            return
        model.check_is_current()
        generation.is_submitted = True
        for state in generation.states:
            self._outputs.add(state)
            self.client.send(messages.Add(model.name, state.request))

    def _spare_for(self, model: ServedModel) -> Spare:
        """A flood on one model leaves some of the room to the others."""
        num_open = sum(each.num_open_requests for each in self.models.values())
        is_crowded = len(self.models) > 1 and 2 * model.num_open_requests > num_open
        return Spare.CROWDED_MODEL if is_crowded else Spare.REQUEST

    def _unsent(self) -> set[Generation]:
        return {each for each, _ in self._open.values() if not each.is_submitted}

    def _discard(self, generation: Generation) -> list[RequestState]:
        """Returns the requests that were still open."""
        states = [state for state in generation.states if state.request_id in self._open]
        for state in states:
            self._forget(generation, state)
            if generation.is_submitted:
                self.client.send(messages.Abort(state.request_id))
                generation.model.stats.finished_choices["abort"] += state.num_open_choices
        return states

    def _forget(self, generation: Generation, state: RequestState) -> None:
        del self._open[state.request_id]
        self._outputs.discard(state.request_id)
        generation.model.num_open_requests -= 1
        generation.num_open_requests -= 1
        if not generation.num_open_requests:
            generation.model.num_open_sequences -= generation.queue_weight
            generation.leave_engine()

    def _take_outputs(self, outputs: messages.EngineCoreOutputs) -> None:
        start_ns = time.monotonic_ns()
        for request_id, failure in outputs.refused.items():
            if request_id in self._open:
                generation, _ = self._open[request_id]
                generation.fail(failure.to_error())
        for step in outputs.outputs:
            self._take_step(step)
        self.pooling.take_outputs(outputs)
        for model in outputs.stats.models.values() if outputs.stats else ():
            for prompt in model.engine.prompts:
                if prompt.request_id in self._open:
                    generation, state = self._open[prompt.request_id]
                    generation.announce_progress(state, prompt.num_computed_tokens)
        if outputs.lease is not None and self._is_limited:
            self.budget.update(outputs.lease)
        if self._spans is not None and outputs.outputs:
            # This runs after the callers that were woken above have rendered and written.
            asyncio.get_running_loop().call_soon(self._record_span, start_ns)

    def _take_step(self, step: StepOutputs) -> None:
        for started in step.started:
            if started.request_id in self._open:
                generation, _ = self._open[started.request_id]
                generation.num_cached_tokens += started.num_cached_tokens
        for end in step.finished:
            if end.request_id in self._open:
                generation, _ = self._open[end.request_id]
                generation.model.stats.finished_choices[end.reason] += 1
        scored: dict[Generation, int] = {}  # bytes
        for scores in step.scores:
            if scores.request_id in self._open:
                generation, _ = self._open[scores.request_id]
                scored[generation] = scored.get(generation, 0) + len(scores.records)
        for state in self._outputs.feed(step):
            generation, _ = self._open[state.request_id]
            stats = generation.model.stats
            times = state.metrics
            if times.last_token_ts > state.last_token_time:
                if state.last_token_time:
                    stats.between_tokens.observe(step.time - state.last_token_time)
                else:
                    stats.first_token.observe(step.time - generation.arrival)
                state.last_token_time = step.time
            if not state.num_open_choices:
                stats.record_finish(state, generation.arrival, step.time)
                generation.count_tokens(state)
                self._forget(generation, state)
                generation.announce(state)
                continue
            if times.num_generation_tokens >= state.due_tokens:
                generation.announce(state)
            if times.num_generation_tokens >= state.next_audit:
                generation.count_tokens(state)
        for generation, num_bytes in scored.items():
            generation.count_output(num_bytes)
        for request_id, num_bytes in step.search_bytes.items():
            if request_id in self._open:
                generation, state = self._open[request_id]
                generation.count_engine_growth(state, num_bytes)

    def _record_span(self, start_ns: int) -> None:
        if self._spans is not None and len(self._spans) < 2 * MAX_SPANS:
            end_ns = time.monotonic_ns()
            # Outputs that arrive together are worked on together, and count once.
            start_ns = max(start_ns, self._spans[-1]) if self._spans else start_ns
            self._spans.extend((start_ns, end_ns))

    def _notice_death(self, reason: str) -> None:
        self.fail_all(reason)
        self.on_death()
