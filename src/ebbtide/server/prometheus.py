"""Writes the metrics: vLLM's under the prefix `vllm:`, and Ebbtide's own under `ebbtide:`."""

import time
from collections.abc import Iterable
from itertools import accumulate

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from ebbtide.metrics.core import CoreStats, ModelStats
from ebbtide.metrics.engine import EngineStats, Histogram
from ebbtide.metrics.names import ACCEPTED_BY_POSITION, counters
from ebbtide.server.context import Context
from ebbtide.serving.models import ServedModel

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_PROCESS = ProcessCollector(registry=None)


class _Families(Collector):
    """Gathers samples, each under its metric. `labels` go on all that are added."""

    def __init__(self) -> None:
        self._metrics: dict[str, Metric] = {}
        self.labels: dict[str, str] = {}

    def collect(self) -> Iterable[Metric]:
        return self._metrics.values()

    def include(self, collector: Collector) -> None:
        for metric in collector.collect():
            metric.samples = [sample._replace(labels=self.labels) for sample in metric.samples]
            self._metrics[metric.name] = metric

    def gauge(self, name: str, help: str, value: float, **labels: str) -> None:
        self._metric(name, help, "gauge").add_sample(name, self.labels | labels, value)

    def counter(self, name: str, help: str, value: float, **labels: str) -> None:
        self._metric(name, help, "counter").add_sample(f"{name}_total", self.labels | labels, value)

    def histogram(self, name: str, help: str, values: Histogram, **labels: str) -> None:
        metric = self._metric(name, help, "histogram")
        labels = self.labels | labels
        bounds = (*map(str, values.bounds), "+Inf")
        for bound, count in zip(bounds, accumulate(values.counts), strict=True):
            metric.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
        metric.add_sample(f"{name}_count", labels, sum(values.counts))
        metric.add_sample(f"{name}_sum", labels, values.total)

    def _metric(self, name: str, help: str, kind: str) -> Metric:
        if name not in self._metrics:
            self._metrics[name] = Metric(name, help, kind)
        return self._metrics[name]


def exposition(context: Context, resident_bytes: int) -> bytes:
    host = context.async_llm.client.stats
    families = _Families()
    # A replica's samples are shown beside the others', so all of them need vLLM's label.
    own = families.labels = {} if context.replica is None else {"engine": str(context.replica)}
    _add_process(families, host, resident_bytes, context.gc_monitor.pauses)
    families.include(_PROCESS)
    for name, model in context.async_llm.models.items():
        families.labels = {"model_name": name, "engine": "0"} | own
        _add_engine(families, model, host.models[name])
        _add_requests(families, model)
        families.labels = {"model_name": name} | own
        _add_memory(families, host.models[name])
        _add_tiers(families, host.models[name].engine)
        _add_adapters(families, model, host.models[name])
    return generate_latest(families)


def _add_process(add: _Families, host: CoreStats, resident_bytes: int, pauses: Histogram) -> None:
    add.gauge("ebbtide:device_info", "Whose memory the limit is for.", 1, device=host.device)
    add.gauge("ebbtide:memory_limit_bytes", "The limit on all the processes.", host.limit)
    add.gauge("ebbtide:memory_charged_bytes", "What counts against the limit.", host.charged)
    add.gauge("ebbtide:memory_resident_bytes", "Proportional set size, in all.", resident_bytes)
    for use, size in host.shared_memory.items():
        add.gauge("ebbtide:memory_shared_bytes", "Charged to no one model.", size, use=use)
    add.gauge("ebbtide:sleeping", "1 between /sleep and /wake_up.", host.sleeping)
    for process, values in (("engine", host.gc_pauses), ("http", pauses)):
        add.histogram("ebbtide:gc_pause_seconds", "Garbage collections.", values, process=process)


def _add_engine(add: _Families, model: ServedModel, stats: ModelStats) -> None:
    engine = stats.engine
    running, waiting = model.running_and_waiting(engine)
    add.gauge("vllm:num_requests_running", "Requests that are in the batch.", running)
    add.gauge("vllm:num_requests_waiting", "Requests that are queued or preempted.", waiting)
    add.gauge("vllm:kv_cache_usage_perc", "Share of the KV cache in use.", engine.kv_cache_usage)
    add.gauge(
        "vllm:cache_config_info",
        "The KV cache's settings, as labels.",
        1,
        block_size=str(stats.block_size),
        cache_dtype=model.settings.model.kv_cache_dtype,
        num_gpu_blocks=str(stats.num_blocks),
        enable_prefix_caching=str(model.settings.cache.enable_prefix_caching),
        swap_space=str(model.settings.cache.swap_space),
    )
    computed = sum(each.num_computed_tokens for each in engine.prompts)
    remaining = sum(each.num_tokens for each in engine.prompts) - computed
    for state, count in (("computed", computed), ("remaining", remaining)):
        add.gauge("ebbtide:prefill_tokens", "Of the prompts in progress.", count, state=state)
    for name, help, count in counters(engine):
        add.counter(name, help, count)
    for place, count in enumerate(engine.drafts.accepted_by_position):
        add.counter(ACCEPTED_BY_POSITION, "By place in the draft.", count, position=str(place))


def _add_requests(add: _Families, model: ServedModel) -> None:
    stats = model.stats
    for reason, count in stats.finished_choices.items():
        add.counter("vllm:request_success", "Choices that ended.", count, finished_reason=reason)
    for name, help, values in (
        ("time_to_first_token_seconds", "From arrival to the first token.", stats.first_token),
        ("inter_token_latency_seconds", "From one token to the next.", stats.between_tokens),
        ("request_time_per_output_token_seconds", "A request's mean.", stats.per_output_token),
        ("e2e_request_latency_seconds", "From arrival to the end.", stats.end_to_end),
        ("request_queue_time_seconds", "From arrival to the first step.", stats.queue),
        ("request_prefill_time_seconds", "From the first step to the first token.", stats.prefill),
        ("request_decode_time_seconds", "From the first token to the end.", stats.decode),
        ("request_inference_time_seconds", "From the first step to the end.", stats.inference),
        ("request_prompt_tokens", "Tokens in a request's prompt.", stats.prompt_tokens),
        ("request_generation_tokens", "Tokens that a request generated.", stats.generation_tokens),
        ("request_max_num_generation_tokens", "Its longest choice.", stats.longest_choice_tokens),
        ("request_params_max_tokens", "A request's max_tokens.", stats.max_tokens),
        ("request_params_n", "A request's n.", stats.choices),
    ):
        add.histogram(f"vllm:{name}", help, values)


def _add_adapters(add: _Families, model: ServedModel, stats: ModelStats) -> None:
    if stats.adapters is None or (requests := stats.engine.lora) is None:
        return
    add.gauge(
        "vllm:lora_requests_info",
        "The adapters of open requests, as labels. The value is the time.",
        time.time(),
        max_lora=str(model.settings.lora.most_in_step or model.limits.max_num_seqs),
        running_lora_adapters=",".join(requests.running),
        waiting_lora_adapters=",".join(requests.waiting),
    )
    add.gauge("ebbtide:adapters_loaded", "LoRA adapters in memory.", stats.adapters.num_loaded)
    add.gauge("ebbtide:adapters_bytes", "What those take.", stats.adapters.resident_bytes)
    add.counter("ebbtide:adapter_loads", "Times that one was loaded.", stats.adapters.num_loads)


def _add_tiers(add: _Families, engine: EngineStats) -> None:
    hits = {"memory": engine.prefix_cache_hits - engine.disk_hits, "disk": engine.disk_hits}
    for tier, count in hits.items():
        add.counter("ebbtide:prefix_cache_hits", "Tokens found cached, by tier.", count, tier=tier)
    if (disk := engine.disk) is None:
        return
    add.gauge("ebbtide:disk_cache_bytes", "Cached prefixes on disk.", disk.stored_bytes)
    for operation, size, failures in (
        ("read", disk.read_bytes, disk.read_failures),
        ("write", disk.written_bytes, disk.write_failures),
    ):
        add.counter("ebbtide:disk_cache_io_bytes", "Read and written.", size, operation=operation)
        help = "Damaged blocks, and errors of the disk."
        add.counter("ebbtide:disk_cache_failures", help, failures, operation=operation)


def _add_memory(add: _Families, stats: ModelStats) -> None:
    for use, size in stats.memory.items():
        add.gauge("ebbtide:model_memory_bytes", "Charged to a model, but for KV.", size, use=use)
    for state, size in stats.kv_pages.items():
        add.gauge("ebbtide:kv_memory_bytes", "KV pages, by their state.", size, state=state)
    if (states := stats.engine.states) is not None:
        add.gauge("ebbtide:state_size_bytes", "One recurrent state.", states.block_bytes)
        add.gauge("ebbtide:states_live", "States that running sequences hold.", states.num_live)
        add.gauge("ebbtide:state_checkpoints", "States kept for hits.", states.num_checkpoints)
        help = "Tokens computed again for lack of a checkpoint."
        add.counter("ebbtide:checkpoint_missed_tokens", help, states.missed_tokens)
    add.gauge("ebbtide:model_loaded", "1 while the weights are in memory.", stats.loaded)
    add.gauge("ebbtide:model_loading", "1 while they are being read.", stats.loading)
    add.counter("ebbtide:model_loads", "Times that the weights were loaded.", stats.num_loads)
    add.gauge("ebbtide:model_load_seconds", "What the last load took.", stats.last_load_seconds)
    add.histogram("ebbtide:step_seconds", "Steps that ran the model.", stats.engine.step_seconds)
