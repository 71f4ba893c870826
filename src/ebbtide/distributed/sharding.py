"""One rank's shard of a model, made from outside it by rewriting its list of ops.

Each matrix is cut along the axis that it declares. A block's first one is cut along its outputs and
its last along its inputs, so that the ranks meet once, in an all-reduce.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from ebbtide.ops import Model
from ebbtide.ops.attention import AnyAttention
from ebbtide.ops.layer_inputs import TableRows
from ebbtide.ops.recurrent import Recurrent, ShortConv
from ebbtide.ops.trace import AllReduce, Embed, Op, trace
from ebbtide.ops.vision import ImageInput
from ebbtide.ops.weights import Linear, Parameter, VocabShard
from ebbtide.types.cache import CacheSpec, RecurrentStateSpec
from ebbtide.types.errors import SettingsError
from ebbtide.weights.views import columns_of, rows_of

# Cuts at multiples of this leave every block of an integer format as it is in the whole matrix.
_BLOCK = 64
# Cuts at multiples of this keep a GGUF file's groups whole.
_GROUP = 32
_MOST_IMBALANCE = 1.06  # that is worth whole blocks


def check_shardable(name: str, model: Model, size: int) -> None:
    layers = [op for op in model.ops if isinstance(op, AnyAttention)]
    heads = [(op.num_heads, op.cache.num_kv_heads) for op in layers]
    for num_heads, num_kv_heads in dict.fromkeys(heads):
        check_heads(name, num_heads, num_kv_heads, size)
    for op in model.ops:
        if isinstance(op, ShortConv):
            if op.width % size:
                raise SettingsError(
                    f"a tensor-parallel size of {size} does not divide the {op.width:,} channels "
                    f"of the convolutions of {name}."
                )
        elif isinstance(op, Recurrent):
            kinds = ("recurrent heads", "groups of them")
            check_heads(name, op.shape.num_heads, op.shape.num_key_heads, size, kinds)


def check_heads(
    name: str,
    num_heads: int,
    num_kv_heads: int,
    size: int,
    kinds: tuple[str, str] = ("attention heads", "KV heads"),
) -> None:
    """Each rank takes as many query heads as any other, and all the KV heads that they read."""
    sizes = [
        each
        for each in range(1, num_heads + 1)
        if num_heads % each == 0 and (num_kv_heads % each == 0 or each % num_kv_heads == 0)
    ]
    if size not in sizes:
        raise SettingsError(
            f"a tensor-parallel size of {size} does not divide the heads of {name}, which has "
            f"{num_heads} {kinds[0]} and {num_kv_heads} {kinds[1]}. The sizes that do are "
            f"{', '.join(map(str, sizes))}."
        )


def cut(total: int, size: int) -> tuple[int, ...]:
    """The bounds of `size` parts of an MLP's columns or a vocabulary. The first is the largest."""
    if total < size:
        raise SettingsError(
            f"a tensor-parallel size of {size} is too large: the model has a matrix with only "
            f"{total} columns to share out."
        )
    in_blocks = _cut_in_units(total, size, _BLOCK)
    if total >= size * _BLOCK and in_blocks[1] <= _MOST_IMBALANCE * total / size:
        return in_blocks
    has_groups = total % _GROUP == 0 and total >= size * _GROUP
    return _cut_in_units(total, size, _GROUP if has_groups else 1)


def _cut_in_units(total: int, size: int, unit: int) -> tuple[int, ...]:
    each, extra = divmod(-(-total // unit), size)
    return tuple(min(unit * (rank * each + min(rank, extra)), total) for rank in range(size + 1))


def shard_model(whole: Model, rank: int, size: int) -> Model:
    """No rank's shard is larger than rank 0's. `check_shardable` must have passed."""
    shards: dict[Op | Linear, Op | Linear] = {}

    def shard_of(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(shard_of, value))
        if isinstance(value, Parameter):
            return _shard_parameter(value, rank, size)
        if isinstance(value, Linear) and value not in shards:
            shards[value] = _shard_matrix(value, rank, size)
        return shards[value] if isinstance(value, Op | Linear) else value

    for op in (*whole.ops, *whole.mtp_ops):
        values = {field.name: shard_of(getattr(op, field.name)) for field in fields(op)}
        if isinstance(op, ImageInput):
            # Only rank 0 has an image's rows, so they go into its share of the sum before them.
            total = values["residual"]
            assert isinstance(total, AllReduce)
            shards[op] = shards[op.residual] = replace(total, x=ImageInput(total.x, op.part))
        elif _gives_partial_sums(op):
            residual = values.pop("residual", None)
            shards[op] = AllReduce(type(op)(**values).sharded(size), residual)
        else:
            shards[op] = type(op)(**values).sharded(size)
    ops, mtp_ops = (trace(*map(shard_of, each)) for each in (whole.ops, whole.mtp_ops))
    specs = tuple(_shard_cache(spec, ops, size) for spec in whole.cache_specs)
    return replace(whole, ops=ops, mtp_ops=mtp_ops, cache_specs=specs)


def _shard_cache(spec: CacheSpec, shard_ops: Sequence[Op], size: int) -> CacheSpec:
    if not isinstance(spec, RecurrentStateSpec):
        return spec.sharded(size)
    # Only the op knows how its state divides.
    own = next(op.cache for op in shard_ops if isinstance(op, Recurrent))
    return replace(spec, state_bytes=own.state_bytes, draft_row_bytes=own.draft_row_bytes)


def _gives_partial_sums(op: Op) -> bool:
    axes = (matrix.shard_axis for matrix in op.products)
    return isinstance(op, Embed | TableRows) or any(
        axis and axis.along == "inputs" for axis in axes
    )


def _shard_matrix(matrix: Linear, rank: int, size: int) -> Linear:
    if (axis := matrix.shard_axis) is None:
        return matrix
    if axis.along == "sums":
        return replace(matrix, biases=() if rank else matrix.biases)
    widths = [part.shape[1 if axis.along == "inputs" else 0] for part in matrix.parts]
    if axis.num_heads:
        ends = [_own_heads(*each, rank, size) for each in zip(widths, axis.num_heads, strict=True)]
    else:
        ends = [cut(width, size)[rank : rank + 2] for width in widths]
    view = columns_of if axis.along == "inputs" else rows_of
    parts = tuple(view(part, *own) for part, own in zip(matrix.parts, ends, strict=True))
    if axis.along == "inputs":  # the bias must come into the ranks' sum once
        return replace(matrix, parts=parts, biases=() if rank else matrix.biases)
    biases = tuple(rows_of(bias, *own) for bias, own in zip(matrix.biases, ends, strict=False))
    vocab_shard = VocabShard(rank, cut(widths[0], size)) if matrix.role == "vocabulary" else None
    return replace(matrix, parts=parts, biases=biases, vocab_shard=vocab_shard)


def _shard_parameter(whole: Parameter, rank: int, size: int) -> Parameter:
    if whole.shard_axis is None:
        return whole
    parts = tuple(
        rows_of(part, *_own_heads(part.shape[0], num_heads, rank, size))
        for part, num_heads in zip(whole.parts, whole.shard_axis.num_heads, strict=True)
    )
    return replace(whole, parts=parts)


def _own_heads(width: int, num_heads: int, rank: int, size: int) -> tuple[int, ...]:
    """With fewer heads than ranks, neighbouring ranks have the same one."""
    head_size, first = width // num_heads, rank * num_heads // size
    return first * head_size, (first + max(num_heads // size, 1)) * head_size
