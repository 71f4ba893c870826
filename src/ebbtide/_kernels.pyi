import enum
from collections.abc import Callable, Iterator, Sequence

from ebbtide.types.arrays import Bf16Array, ByteArray, Float32Array, Int32Array
from ebbtide.types.step import SamplerSpec, StateRows

PANEL_WIDTH: int
STRIP_WIDTH: int
MAX_HEAD_SIZE: int
MAX_ROPE_SIZE: int
MAX_CONV_SIZE: int
LORA_RANK_GROUP: int
LORA_SCRATCH_BYTES: int

class Rows:
    def __init__(self, address: int, stride: int) -> None: ...

class Placement:
    def __init__(self, first_output: int, gated: bool) -> None: ...
    def output_of(self, row: int, /) -> int: ...

class WeightFormat:
    def __init__(
        self,
        bits: int,
        group_size: int = 0,
        has_offsets: bool = False,
        rotated: bool = False,
        levels: Sequence[int] = (),
        spans_blocks: bool = False,
        table_is_wide: bool = False,
        span_blocks: int = 0,
    ) -> None: ...
    @staticmethod
    def float16() -> WeightFormat: ...
    @staticmethod
    def bounded(bits: int, /) -> WeightFormat: ...
    @property
    def is_integer(self) -> bool: ...
    @property
    def is_bounded(self) -> bool: ...
    @property
    def is_float16(self) -> bool: ...
    @property
    def bits(self) -> int: ...
    @property
    def rotated(self) -> bool: ...
    @property
    def has_table(self) -> bool: ...
    def lines_for(self, num_inputs: int, /) -> int: ...
    def input_stride(self, num_inputs: int, /) -> int: ...

class PackedMatrix:
    def __init__(
        self,
        address: int,
        bias_address: int,
        num_panels: int,
        num_inputs: int,
        format: WeightFormat,
        input_order_address: int = 0,
    ) -> None: ...
    def pack(
        self, kernels: Kernels, rows: Bf16Array, first_row: int, placement: Placement, /
    ) -> None: ...
    def pack_floats(
        self, kernels: Kernels, rows: Float32Array, first_row: int, placement: Placement, /
    ) -> None: ...
    def pack_table_groups(
        self,
        codes: ByteArray,
        are_neighbours: bool,
        scales: Float32Array,
        factors: Float32Array | None,
        first_row: int,
        placement: Placement,
    ) -> None: ...
    def pack_groups(
        self,
        codes: ByteArray,
        scales: Float32Array,
        offsets: Float32Array | None,
        units: Float32Array | None,
        first_row: int,
        placement: Placement,
    ) -> None: ...

class Epilogue(enum.Enum):
    STORE = ...
    ADD = ...
    GATED = ...
    ACTIVATED = ...

class Nonlinearity(enum.Enum):
    SILU = ...
    GELU = ...
    GELU_TANH = ...
    RELU = ...
    RELU2 = ...

class AttentionGate(enum.Enum):
    NONE = ...
    ELEMENT = ...
    HEAD = ...

class KvInRow(enum.Enum):
    NONE = ...
    KEYS = ...
    KEYS_AND_VALUES = ...

class Recurrence(enum.Enum):
    SHORT_CONV = ...
    GATED_DELTA = ...
    MAMBA2 = ...

class NormResult(enum.Enum):
    ACTIVATIONS = ...
    FLOATS = ...
    ADDED = ...

def kv_layer_bytes(
    num_kv_heads: int, head_size: int, rope_size: int, block_size: int, element_bytes: int, /
) -> int: ...

class AttentionLayer:
    gate: AttentionGate
    kv_in_row: KvInRow
    value_norm_epsilon: float
    def __init__(
        self,
        num_heads: int,
        num_kv_heads: int,
        head_size: int,
        block_size: int,
        window: int,
        element_bytes: int,
        scale: float,
        num_frequencies: int,
        soft_cap: float = 0.0,
        query_norm_address: int = 0,
        key_norm_address: int = 0,
        norm_epsilon: float = 0.0,
    ) -> None: ...
    def store_float16(self, kernels: Kernels, /) -> None: ...
    def set_sinks(self, address: int, /) -> None: ...
    def set_query_scale(self, beta: float, period: int, /) -> None: ...

class LatentLayer:
    def __init__(
        self,
        num_heads: int,
        latent_size: int,
        rope_size: int,
        key_size: int,
        value_size: int,
        interleaved: bool,
    ) -> None: ...
    @property
    def floats_width(self) -> int: ...
    @property
    def activations_width(self) -> int: ...
    def attention_layer(
        self, block_size: int, element_bytes: int, scale: float, /
    ) -> AttentionLayer: ...
    def set_weights(
        self, norm_address: int, epsilon: float, key_up: PackedMatrix, value_up: PackedMatrix, /
    ) -> None: ...
    def set_rows(
        self, latents: Rows, floats: Rows, activations: Rows, wave_rows: int, /
    ) -> None: ...

class RecurrentLayer:
    min_step: float
    max_step: float
    def __init__(
        self,
        kind: Recurrence,
        conv_size: int,
        value_size: int,
        num_heads: int,
        key_size: int,
        num_key_heads: int,
    ) -> None: ...
    @property
    def mixed_width(self) -> int: ...
    def set_conv(self, weight_address: int, bias_address: int, /) -> None: ...
    def set_decay(self, rates_address: int, step_bias_address: int, /) -> None: ...
    def set_norm(self, weight_address: int, epsilon: float, /) -> None: ...
    def set_skip(self, address: int, /) -> None: ...

class MoeLayer:
    router_input: Rows
    score_scale: float
    routed_scale: float
    scale: float
    def __init__(
        self,
        router: PackedMatrix,
        experts: Sequence[tuple[PackedMatrix, PackedMatrix]],
        epilogue: Epilogue,
        nonlinearity: Nonlinearity,
        top_k: int,
        renormalize: bool,
    ) -> None: ...
    def set_sigmoid(
        self, bias_address: int, num_groups: int, top_groups: int, epsilon: float, /
    ) -> None: ...
    def set_shared(
        self,
        up: PackedMatrix,
        down: PackedMatrix,
        epilogue: Epilogue,
        nonlinearity: Nonlinearity,
        has_gate: bool,
        /,
    ) -> None: ...
    def set_clamp(self, limit: float, gain: float, /) -> None: ...
    def set_expert_scales(self, address: int, /) -> None: ...
    def set_latent(self, into: PackedMatrix, out_of: PackedMatrix, /) -> None: ...

class MoeScratch:
    def __init__(
        self,
        scores: Rows,
        grouped: Rows,
        inner: Rows,
        num_rows: int,
        merits: Rows,
        latent_inputs: Rows,
        latent_sums: Rows,
    ) -> None: ...

class ThreadPool:
    interrupted: bool
    def __init__(
        self, num_threads: int, cpus: Sequence[Sequence[int]] = (), nodes: Sequence[int] = ()
    ) -> None: ...
    def node_bounds(self, num_panels: int, /) -> list[int]: ...
    def close(self) -> None: ...
    @property
    def num_threads(self) -> int: ...
    @property
    def progress(self) -> int: ...

class Kernels:
    @property
    def name(self) -> str: ...
    @property
    def activation_bytes(self) -> int: ...
    @property
    def takes_float16(self) -> bool: ...
    def float_operations(self, pool: ThreadPool, rounds: int, /) -> float: ...
    def int8_operations(self, pool: ThreadPool, rounds: int, /) -> float: ...
    def int4_operations(self, pool: ThreadPool, rounds: int, /) -> float: ...
    def read_memory(self, pool: ThreadPool, memory: ByteArray, streams: int, /) -> None: ...

def supported_kernels() -> list[Kernels]: ...
def sampler_scratch_bytes(vocab_size: int, /) -> int: ...

class LoraTerm:
    def __init__(
        self,
        a_address: int,
        b_address: int,
        rank: int,
        scale: float,
        panels: tuple[int, int],
        halves: tuple[int, int],
    ) -> None: ...

class LoraAdapter:
    def add(self, matrix: PackedMatrix, term: LoraTerm, /) -> None: ...
    def set_embedding(self, table: PackedMatrix, term: LoraTerm, /) -> None: ...

class Tensor:
    def __init__(self, room: int, stride: int, is_whole: bool) -> None: ...

class PoolKind(enum.Enum):
    CLS = 0
    LAST = 1
    MEAN = 2
    MAX = 3
    MEAN_SQRT_LEN = 4
    WEIGHTED_MEAN = 5

class Progress(enum.Enum):
    PAUSED = 0
    FINISHED = 1
    INTERRUPTED = 2

def bounded_head_bytes(head_size: int, /) -> tuple[int, int]:
    """Of one query, and of a tile of keys and values."""

class EncoderStep:
    @staticmethod
    def read_input(input: int, result: Tensor, /) -> EncoderStep: ...
    @staticmethod
    def write_output(output: int, x: Tensor, /) -> EncoderStep: ...
    @staticmethod
    def embed(table: PackedMatrix, ids: int, scale: float, result: Tensor, /) -> EncoderStep: ...
    @staticmethod
    def add_table_rows(
        table: PackedMatrix, ids: int, factors: int, spare: Tensor, sums: Tensor, /
    ) -> EncoderStep: ...
    @staticmethod
    def norm(
        weight: int,
        bias: int,
        width: int,
        epsilon: float,
        kind: NormResult,
        x: Tensor,
        result: Tensor,
        /,
    ) -> EncoderStep: ...
    @staticmethod
    def to_activations(width: int, x: Tensor, result: Tensor, /) -> EncoderStep: ...
    @staticmethod
    def linear(
        matrices: Sequence[tuple[int, PackedMatrix]],
        epilogue: Epilogue,
        nonlinearity: Nonlinearity,
        scale: float,
        x: Tensor,
        result: Tensor,
        /,
    ) -> EncoderStep: ...
    @staticmethod
    def rope_angles(
        frequencies: Sequence[float],
        axes: Sequence[int],
        sections: int,
        scale: float,
        positions: int,
        result: Tensor,
        /,
    ) -> EncoderStep: ...
    @staticmethod
    def split_qkv(
        layer: AttentionLayer,
        is_bounded: bool,
        rope_sections: int,
        qkv: Tensor,
        angles: Tensor,
        queries: Tensor,
        kv: Tensor,
        /,
    ) -> EncoderStep: ...
    @staticmethod
    def attend(
        layer: AttentionLayer,
        is_bounded: bool,
        lookahead: int,
        bias_address: int,
        bias_reach: int,
        queries: Tensor,
        kv: Tensor,
        result: Tensor,
        /,
    ) -> EncoderStep: ...
    @staticmethod
    def merge_rows(
        width: int, count: int, averages: bool, x: Tensor, result: Tensor, /
    ) -> EncoderStep: ...
    @staticmethod
    def pool(
        width: int, kinds: Sequence[PoolKind], rows_per_result: int, x: Tensor, result: Tensor, /
    ) -> EncoderStep: ...
    @staticmethod
    def activate(
        width: int, nonlinearity: Nonlinearity, x: Tensor, result: Tensor, /
    ) -> EncoderStep: ...
    @staticmethod
    def tanh(width: int, x: Tensor, result: Tensor, /) -> EncoderStep: ...
    @staticmethod
    def sigmoid(width: int, x: Tensor, result: Tensor, /) -> EncoderStep: ...
    @staticmethod
    def normalize(width: int, x: Tensor, result: Tensor, /) -> EncoderStep: ...
    @staticmethod
    def scale(width: int, factor_address: int, x: Tensor, /) -> EncoderStep: ...
    @staticmethod
    def from_bf16(width: int, x: Tensor, result: Tensor, /) -> EncoderStep: ...
    @staticmethod
    def clamp(width: int, bounds_address: int, x: Tensor, result: Tensor, /) -> EncoderStep: ...
    @staticmethod
    def multiply(width: int, left: Tensor, right: Tensor, result: Tensor, /) -> EncoderStep: ...
    @staticmethod
    def standardize(
        width: int, means: int, scales: int, x: Tensor, result: Tensor, /
    ) -> EncoderStep: ...
    @staticmethod
    def copy_columns(width: int, column: int, x: Tensor, result: Tensor, /) -> EncoderStep: ...

class EncoderProgram:
    def __init__(self, kernels: Kernels, pool: ThreadPool, wave_rows: int, /) -> None: ...
    def add_phase(self, rows_per_result: int, /) -> None: ...
    def add(self, step: EncoderStep, outputs: int, /) -> None: ...
    def start(
        self,
        lengths: Sequence[int],
        pool_starts: Sequence[int],
        arrays: Sequence[tuple[int, int]],
        rooms: Sequence[int],
        outputs: int,
        quantized_inputs: tuple[int, int],
        partials: tuple[int, int],
        /,
    ) -> None: ...
    def advance(self, seconds: float, /) -> Progress: ...
    def start_profile(self) -> None: ...
    def stop_profile(self) -> Iterator[tuple[str, int, int]]: ...

class Program:
    def __init__(
        self,
        kernels: Kernels,
        pool: ThreadPool,
        vocab_size: int,
        max_tokens: int,
        max_outputs: int,
        max_slots: int,
        sampler_address: int,
        partials_address: int,
        partials_bytes: int,
    ) -> None: ...
    def add_embed(
        self, table: PackedMatrix, output: Rows, scale: float, first_token: int, end_token: int, /
    ) -> None: ...
    def add_positions(
        self, table: PackedMatrix, num_positions: int, scratch: Rows, sums: Rows, /
    ) -> None: ...
    def add_angles(
        self, frequencies: Sequence[float], scale: float, output: Rows, axes: Sequence[int], /
    ) -> None: ...
    def add_image_input(self, width: int, part: int, rows: Rows, /) -> None: ...
    def add_norm(
        self,
        weight_address: int,
        bias_address: int,
        width: int,
        epsilon: float,
        result: NormResult,
        input: Rows,
        output: Rows,
        outputs_only: bool,
        /,
    ) -> None: ...
    def add_to_activations(
        self, width: int, input: Rows, output: Rows, outputs_only: bool, /
    ) -> None: ...
    def add_linear(
        self,
        input: Rows,
        weights_and_outputs: Sequence[tuple[PackedMatrix, Rows]],
        epilogue: Epilogue,
        nonlinearity: Nonlinearity,
        scale: float,
        outputs_only: bool,
        /,
    ) -> None: ...
    def add_experts(
        self,
        layer: MoeLayer,
        scratch: MoeScratch,
        input: Rows,
        output: Rows,
        adds: bool,
        outputs_only: bool,
        /,
    ) -> None: ...
    def add_recurrent(
        self,
        layer: RecurrentLayer,
        layer_index: int,
        projected: Rows,
        mixed: Rows,
        output: Rows,
        average_call: int,
        mean_squares: Rows,
        /,
    ) -> None: ...
    def add_hidden_input(self, width: int, output: Rows, /) -> None: ...
    def add_hidden_output(self, width: int, input: Rows, outputs_only: bool, /) -> None: ...
    def add_concat(
        self,
        left: Rows,
        left_width: int,
        right: Rows,
        right_width: int,
        output: Rows,
        outputs_only: bool,
        /,
    ) -> None: ...
    def add_attention(
        self,
        layer: AttentionLayer,
        group: int,
        layer_index: int,
        qkv: Rows,
        angles: Rows,
        output: Rows,
        outputs_only: bool,
        qkv_outputs_only: bool,
        bidirectional_images: bool,
        /,
    ) -> None: ...
    def add_latent_attention(
        self,
        layer: AttentionLayer,
        latent: LatentLayer,
        group: int,
        layer_index: int,
        queries: Rows,
        angles: Rows,
        output: Rows,
        outputs_only: bool,
        /,
    ) -> None: ...
    def add_output_rows(self, input: Rows, output: Rows, /) -> None: ...
    def add_host_call(self, call: int, outputs_only: bool, /) -> None: ...
    def add_scale(self, width: int, factor: int, rows: Rows, outputs_only: bool, /) -> None: ...
    def add_layer_input(
        self,
        norm_weight: int,
        width: int,
        epsilon: float,
        nonlinearity: Nonlinearity,
        table_scale: float,
        scale: float,
        gate: Rows,
        projected: Rows,
        looked_up: Rows,
        output: Rows,
        outputs_only: bool,
        /,
    ) -> None: ...
    def add_residual(self, width: int, input: Rows, sums: Rows, outputs_only: bool, /) -> None: ...
    def add_head(
        self,
        input: Rows,
        weight: PackedMatrix,
        logits: Rows,
        slice_rows: int,
        cap: float,
        gather_call: int,
        samples: bool,
        scale: float,
        /,
    ) -> None: ...
    def attach_cache(
        self,
        group: int,
        memory: ByteArray,
        page_bytes: int,
        block_bytes: int,
        blocks_per_page: int,
        /,
    ) -> None: ...
    def attach_states(
        self,
        memory: ByteArray,
        page_bytes: int,
        block_bytes: int,
        blocks_per_page: int,
        layer_bytes: int,
        max_drafts: int,
        /,
    ) -> None: ...
    def attach_input_scratch(self, address: int, num_bytes: int, /) -> None: ...
    def set_sampler(self, slot: int, spec: SamplerSpec, /) -> None: ...
    def set_unknown_tokens(self, ids: Sequence[int], /) -> None: ...
    def run(
        self,
        tokens: Int32Array,
        blocks: Sequence[Int32Array],
        slots: Int32Array,
        starts: Int32Array,
        counts: Int32Array,
        output_rows: Int32Array,
        output_slots: Int32Array,
        output_targets: Int32Array,
        output_num_top: Int32Array,
        token_ids: Int32Array,
        logprobs: Float32Array,
        ranks: Int32Array,
        top_token_ids: Int32Array,
        top_logprobs: Float32Array,
        logits: Float32Array | None,
        masks: tuple[Int32Array, Int32Array] | None,
        states: StateRows | None,
        hidden_input: Float32Array | None,
        hidden_output: Float32Array | None,
        adapters: Int32Array | None,
        images: Sequence[tuple[int, Float32Array]],
        rope_positions: Int32Array | None,
        host: Callable[[int, int, bool], bool] | None,
    ) -> bool: ...
    def set_adapter(self, number: int, adapter: LoraAdapter, /) -> None: ...
    def drop_adapter(self, number: int, /) -> None: ...
    def start_trace(self, num_threads: int, /) -> None: ...
    def stop_trace(self) -> list[tuple[str, int, list[float]]]: ...
    def start_profile(self) -> None: ...
    def stop_profile(self) -> Iterator[tuple[str, int, int]]: ...
