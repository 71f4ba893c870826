"""vLLM's flags that are not settings here, and what becomes of each.

A flag that cannot change results is accepted with a notice. Any other is accepted only at a value
that asks for what Ebbtide does anyway, and is otherwise refused by name. When a feature is built,
its flags move from this table to a settings group.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ebbtide.config.declare import Setting
from ebbtide.config.parsing.values import parse_bool

_SHORT_FLAGS = {
    "pipeline_parallel_size": ("-pp",),
    "compilation_config": ("-cc",),
    "optimization_level": ("-O",),
}


@dataclass(frozen=True)
class VllmFlag(Setting):
    """Its `help` says why it is not a setting."""

    is_harmless: bool = False  # whatever its value, results stay the same
    neutral: tuple[str, ...] = ()

    @property
    def is_switch(self) -> bool:
        return self.annotation is bool

    def is_neutral(self, value: Any) -> bool:
        if isinstance(value, dict | list | tuple):
            return not value
        if self.is_switch:
            try:
                return not parse_bool(value) and "off" in self.neutral
            except ValueError:
                return False
        word = str(value).lower().removeprefix("torch.").removesuffix(".0")
        return word in ("", "none", "{}", *self.neutral)


def _flags(
    is_harmless: bool, reason: str, switches: str = "", values: str = "", **neutral: tuple[str, ...]
) -> Iterator[VllmFlag]:
    """A name that ends in "..." takes a list. Each keyword is a flag, with its neutral values."""
    flag = functools.partial(VllmFlag, None, reason, is_harmless=is_harmless)
    for name in switches.split():
        yield flag(name=name, annotation=bool, neutral=() if is_harmless else ("off",))
    for word in (*values.split(), *neutral):
        name, kind = word.removesuffix("..."), list[str] if word.endswith("...") else str
        aliases = _SHORT_FLAGS.get(name, ())
        yield flag(name=name, annotation=kind, neutral=neutral.get(name, ()), aliases=aliases)


_harmless = functools.partial(_flags, True)
_refused = functools.partial(_flags, False)
_ONE = ("1",)

_TABLE = [
    *_harmless(
        "nothing goes through torch.compile, and the sizes of CUDA graphs are fixed",
        values="compilation_config optimization_level cudagraph_capture_sizes... "
        "max_cudagraph_capture_size",
    ),
    *_harmless("--preset chooses the settings for a goal", values="performance_mode"),
    *_harmless(
        "the kernels are chosen for the processor",
        switches="disable_cascade_attn enable_flashinfer_autotune",
        values="attention_backend attention_config kernel_config moe_backend linear_backend "
        "gdn_prefill_backend mamba_backend mamba_ssu_algorithm",
    ),
    *_harmless(
        "code from a checkpoint is never run", switches="trust_remote_code", values="code_revision"
    ),
    *_harmless(
        "it is always on",
        switches="enable_prompt_tokens_details enable_request_id_headers enable_reasoning",
    ),
    *_harmless(
        "tensor parallelism has one way to split, load and reduce",
        switches="disable_custom_all_reduce enable_expert_parallel enable_eplb enable_dbo",
        values="max_parallel_loading_workers all2all_backend eplb_config "
        "distributed_timeout_seconds",
    ),
    *_harmless(
        "the server has one HTTP process and one engine process",
        switches="disable_frontend_multiprocessing",
        values="api_server_count tokenizer_pool_size renderer_num_workers",
    ),
    *_harmless("the server has no interactive documentation", switches="disable_fastapi_docs"),
    *_harmless(
        "it tunes a part of vLLM that Ebbtide does not have",
        switches="async_scheduling disable_async_output_proc use_v2_block_manager "
        "disable_hybrid_kv_cache_manager use_tqdm_on_load",
        values="prefix_caching_hash_algo max_num_partial_prefills "
        "max_long_partial_prefills scheduler_delay_factor safetensors_load_strategy "
        "ignore_patterns...",
    ),
    *_harmless(
        "the log and the metrics have no such option",
        switches="enable_log_outputs enable_log_deltas log_error_stack aggregate_engine_logging "
        "enable_logging_iteration_details kv_cache_metrics cudagraph_metrics enable_mfu_metrics",
        values="disable_access_log_for_endpoints log_config_file logging_config "
        "kv_cache_metrics_sample show_hidden_metrics_for_version",
    ),
    *_harmless("EBBTIDE_LOG_LEVEL sets how much is logged", values="log_level"),
    *_harmless(
        "the server has no such route",
        switches="enable_server_load_tracking enable_tokenizer_info_endpoint enable_offline_docs",
    ),
    *_harmless(
        "a request's line and headers may have 64 KiB",
        values="h11_max_incomplete_event_size h11_max_header_count",
    ),
    *_harmless("all the weights stay where the model runs", values="cpu_offload_gb"),
    *_harmless(
        "images have one way to be sized, cached and encoded",
        switches="skip_mm_profiling disable_mm_preprocessor_cache disable_chunked_mm_input "
        "mm_device_do_normalize",
        values="mm_encoder_tp_mode mm_processor_cache_type mm_encoder_attn_backend "
        "mm_hasher_algorithm mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name "
        "mm_tensor_ipc mm_processor_device mm_ipc_gpu_memory_gb",
    ),
    *_harmless("an image always stands where its message has it", switches="interleave_mm_strings"),
    *_harmless("video is not supported", values="video_pruning_rate video_pruning_method"),
    *_harmless("no adapter is applied to a vision tower", switches="enable_tower_connector_lora"),
    *_refused("a request names its own adapter", values="default_mm_loras"),
    *_refused(
        "images come as files, and the model's own tower encodes them",
        switches="enable_mm_embeds mm_encoder_only",
        values="mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path "
        "mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_every_wrap",
    ),
    *_refused(
        "a model is split by --tensor-parallel-size alone, and Ray reaches other machines",
        pipeline_parallel_size=_ONE,
        decode_context_parallel_size=_ONE,
        prefill_context_parallel_size=_ONE,
        nnodes=_ONE,
        node_rank=("0",),
    ),
    *_harmless("replicas always run on Ray", values="data_parallel_backend"),
    *_refused(
        "one command starts all the replicas, on the Ray cluster of --ray-address",
        switches="headless data_parallel_hybrid_lb data_parallel_external_lb",
        values="data_parallel_address data_parallel_rpc_port data_parallel_rank "
        "data_parallel_start_rank",
    ),
    *_harmless(
        "an int8 KV cache has a scale for each token and head, and an fp8 one the checkpoint's",
        switches="calculate_kv_scales",
    ),
    *_harmless(
        "checkpoints of recurrent state are placed where prompts are likely to share them",
        switches="enable_mamba_shared_prefix_checkpoint",
        values="mamba_cache_mode mamba_block_size prefix_match_unit",
    ),
    *_harmless(
        "recurrent state is kept in float32, and never rounded",
        switches="enable_mamba_cache_stochastic_rounding",
        values="mamba_cache_philox_rounds",
        mamba_cache_dtype=("auto", "float32"),
        mamba_ssm_cache_dtype=("auto", "float32"),
    ),
    *_refused("--quantization takes no options", values="quantization_config"),
    *_refused(
        "only the built-in formats of tool calls and reasoning are read",
        values="tool_parser_plugin reasoning_config",
        # Nemotron 3's model cards name these files. Their formats are built in, and none is run.
        reasoning_parser_plugin=(
            "none",
            "nano_v3_reasoning_parser.py",
            "super_v3_reasoning_parser.py",
        ),
    ),
    *_refused("a template gets the nearest effort that it takes", values="reasoning_effort_map"),
    *_harmless("adapters are kept in bfloat16", lora_dtype=("auto", "bfloat16")),
    *_harmless(
        "adapters have one way to be split, laid out and run",
        switches="fully_sharded_loras specialize_active_lora enable_mixed_moe_lora_format",
    ),
    *_harmless("an adapter with new tokens is refused", values="lora_extra_vocab_size"),
    *_refused("all of an adapter's modules are applied", values="lora_target_modules..."),
    *_refused("prompts are text or token ids", switches="enable_prompt_embeds"),
    *_refused(
        "a model's task follows from its files, or from --runner and --convert",
        task=("auto", "generate"),
    ),
    *_refused(
        "a model is read from its config.json and tokenizer.json",
        values="hf_config_path model_loader_extra_config",
        config_format=("auto", "hf"),
        tokenizer_mode=("auto", "hf"),
        model_impl=("auto", "vllm"),
    ),
    *_refused(
        "--hf-overrides is the way to change a model's config",
        switches="disable_sliding_window",
        values="rope_scaling rope_theta",
    ),
    *_refused(
        "a chat template gets typed parts where a message has images, and otherwise text",
        chat_template_content_format=("auto", "string"),
    ),
    *_refused("logprobs come from the unfiltered logits", logprobs_mode=("raw_logprobs",)),
    *_refused(
        "plug-ins are not loaded",
        values="logits_processors... middleware worker_cls worker_extension_cls scheduler_cls "
        "additional_config",
    ),
    *_refused(
        "the KV cache stays within one server",
        values="kv_transfer_config kv_events_config kv_offloading_size",
    ),
    *_refused(
        "traces are not exported; --profile-result-dir writes them to a folder",
        values="otlp_traces_endpoint collect_detailed_traces...",
    ),
]

VLLM_FLAGS = {flag.name: flag for flag in _TABLE}
