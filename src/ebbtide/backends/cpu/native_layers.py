"""Describes the ops that have many settings to the native program."""

from ebbtide._kernels import (
    MAX_CONV_SIZE,
    MAX_HEAD_SIZE,
    MAX_ROPE_SIZE,
    AttentionGate,
    AttentionLayer,
    Epilogue,
    KvInRow,
    LatentLayer,
    MoeLayer,
    Nonlinearity,
    Recurrence,
    RecurrentLayer,
    Rows,
)
from ebbtide.backends.cpu.packing import PackedWeights
from ebbtide.backends.cpu.vectors import Vectors
from ebbtide.ops.attention import Attention, LatentAttention
from ebbtide.ops.experts import MoE
from ebbtide.ops.recurrent import GatedDeltaNet, Mamba2, Recurrent, ShortConv
from ebbtide.ops.weights import Linear
from ebbtide.types.errors import ModelLoadError

_RECURRENCES = {
    ShortConv: Recurrence.SHORT_CONV,
    GatedDeltaNet: Recurrence.GATED_DELTA,
    Mamba2: Recurrence.MAMBA2,
}


def check_head_size(size: int) -> None:
    if size > MAX_HEAD_SIZE:
        raise ModelLoadError(
            f"the model's heads have {size:,} elements; "
            f"the CPU kernels take at most {MAX_HEAD_SIZE}."
        )


def epilogue_of(weight: Linear, adds: bool = False) -> tuple[Epilogue, Nonlinearity]:
    if weight.activation is None:  # then any nonlinearity will do
        return Epilogue.ADD if adds else Epilogue.STORE, Nonlinearity.SILU
    epilogue = Epilogue.GATED if weight.gated else Epilogue.ACTIVATED
    return epilogue, Nonlinearity[weight.activation.upper()]


def attention_layer(op: Attention, vectors: Vectors, block_size: int) -> AttentionLayer:
    query_norm = op.qk_norms[0] if op.qk_norms else None
    key_norm = op.qk_norms[1] if op.qk_norms and op.kv_in_row != "none" else None
    layer = AttentionLayer(
        num_heads=op.num_heads,
        num_kv_heads=op.cache.num_kv_heads,
        head_size=op.cache.head_size,
        block_size=block_size,
        window=op.cache.sliding_window or 0,
        element_bytes=op.cache.element_bytes,
        scale=op.scale,
        num_frequencies=len(op.rope.frequencies) if op.rope else 0,
        soft_cap=op.softcap or 0,
        query_norm_address=vectors.weight_address(query_norm),
        key_norm_address=vectors.weight_address(key_norm),
        norm_epsilon=query_norm.epsilon if query_norm else 0,
    )
    layer.gate = AttentionGate[(op.gate or "none").upper()]
    layer.kv_in_row = KvInRow[op.kv_in_row.upper()]
    layer.set_sinks(vectors.address(op.sinks))
    if op.value_norm_epsilon is not None:
        layer.value_norm_epsilon = op.value_norm_epsilon
    if op.query_scale is not None:
        layer.set_query_scale(*op.query_scale)
    return layer


def bare_latent_layer(op: LatentAttention) -> LatentLayer:
    """Its sizes alone, which need no addresses."""
    check_head_size(max(op.cache.head_size, op.key_up.num_inputs))
    if op.cache.rope_size > MAX_ROPE_SIZE:
        raise ModelLoadError(
            f"the model's latent attention has RoPE on {op.cache.rope_size:,} elements; "
            f"the CPU kernels take at most {MAX_ROPE_SIZE}."
        )
    return LatentLayer(
        num_heads=op.num_heads,
        latent_size=op.cache.head_size,
        rope_size=op.cache.rope_size,
        key_size=op.key_up.num_inputs,
        value_size=op.width // op.num_heads,
        interleaved=op.interleaved,
    )


def latent_layer(op: LatentAttention, weights: PackedWeights) -> LatentLayer:
    layer, norm = bare_latent_layer(op), weights.vectors.weight_address(op.norm)
    layer.set_weights(norm, op.norm.epsilon, weights.matrix(op.key_up), weights.matrix(op.value_up))
    return layer


def moe_layer(op: MoE, weights: PackedWeights, router_input: Rows) -> MoeLayer:
    matrix = weights.matrix
    experts = [(matrix(up), matrix(down)) for up, down in op.experts]
    epilogue, nonlinearity = epilogue_of(op.experts[0][0])
    layer = MoeLayer(matrix(op.router), experts, epilogue, nonlinearity, op.top_k, op.renormalize)
    layer.routed_scale, layer.scale = op.routed_scale, op.scale
    layer.router_input, layer.score_scale = router_input, op.score_scale
    layer.set_expert_scales(weights.vectors.address(op.expert_scales))
    if op.clamp is not None:
        layer.set_clamp(op.clamp.limit, op.clamp.gain)
    if op.scoring == "sigmoid":
        bias = weights.vectors.address(op.choice_bias)
        layer.set_sigmoid(bias, op.num_groups, op.top_groups, op.epsilon)
    if op.shared is not None:
        up, down = op.shared
        layer.set_shared(matrix(up), matrix(down), *epilogue_of(up), op.has_shared_gate)
    if op.latent is not None:
        layer.set_latent(*map(matrix, op.latent))
    return layer


def bare_recurrent_layer(op: Recurrent) -> RecurrentLayer:
    """Its sizes alone, which need no addresses."""
    shape = op.shape
    check_head_size(shape.key_size)
    if shape.conv_size > MAX_CONV_SIZE:
        raise ModelLoadError(
            f"the model's convolutions have {shape.conv_size:,} taps; "
            f"the CPU kernels take at most {MAX_CONV_SIZE}."
        )
    return RecurrentLayer(
        kind=_RECURRENCES[type(op)],
        conv_size=shape.conv_size,
        value_size=shape.value_size,
        num_heads=shape.num_heads,
        key_size=shape.key_size,
        num_key_heads=shape.num_key_heads,
    )


def recurrent_layer(op: Recurrent, vectors: Vectors) -> RecurrentLayer:
    layer, address = bare_recurrent_layer(op), vectors.address
    layer.set_conv(address(op.conv), address(op.conv_bias))
    if isinstance(op, GatedDeltaNet | Mamba2):
        layer.set_decay(address(op.decay_rates), address(op.step_bias))
        layer.set_norm(address(op.norm_weight), op.epsilon)
    if isinstance(op, Mamba2):
        layer.set_skip(address(op.skip))
        layer.min_step, layer.max_step = op.step_limits
    return layer
