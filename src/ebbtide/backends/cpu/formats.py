"""Which number format each matrix is kept in. docs/internals/cpu-kernels.md gives the reasons."""

from collections.abc import Sequence

from ebbtide._kernels import WeightFormat
from ebbtide.config.model import Quantization
from ebbtide.ops.weights import SENSITIVE_ROLES, UNQUANTIZED_ROLES, Linear
from ebbtide.types.dtype import Dtype
from ebbtide.types.quantized import GroupFormat, TensorSource, is_grouped
from ebbtide.weights.views import scheme_of

FLOATS = {"bfloat16": WeightFormat(bits=16), "float16": WeightFormat.float16()}
INT8 = WeightFormat(bits=8, rotated=True)
_FOUR_BITS = WeightFormat(bits=4, group_size=32, rotated=True)
_FIVE_BITS = WeightFormat(bits=5, group_size=32, rotated=True)
# By instruction set: the widths in which an encoder multiplies quicker in a bounded format.
BOUNDED_BITS = {"avx2": (16, 8), "avx2_vnni": (16,), "avx512_vnni": (16,)}


def stored_format(source: TensorSource) -> GroupFormat | None:
    return source.group_format if is_grouped(source) else None


def is_quantized(source: TensorSource) -> bool:
    return is_grouped(source) or scheme_of(source) is not None


def format_of(
    weight: Linear, parts: Sequence[TensorSource], quantization: Quantization | None, dtype: Dtype
) -> WeightFormat:
    """For parts of `weight` that must share a format. Integers in a file stay as they are."""
    if weight.role in UNQUANTIZED_ROLES:
        return FLOATS[dtype]
    stored = set(map(stored_format, parts))
    if len(stored) > 1:
        return INT8
    group_format = stored.pop()
    if group_format is not None and group_format.bits < 8:
        if group_format.order is not None and weight.role == "vocabulary":
            return INT8  # embeddings are looked up in the order of their inputs
        return WeightFormat(
            group_format.bits,
            group_format.group_size,
            group_format.has_offsets,
            levels=group_format.levels,
            spans_blocks=group_format.spans_blocks,
            table_is_wide=group_format.table_is_wide,
            span_blocks=group_format.span_blocks,
        )
    if quantization == "int4":
        return _FIVE_BITS if weight.role in SENSITIVE_ROLES else _FOUR_BITS
    return INT8 if quantization == "int8" or any(map(is_quantized, parts)) else FLOATS[dtype]


def bounded_format(
    weight: Linear, usual: WeightFormat, bounded_bits: Sequence[int]
) -> WeightFormat:
    """What takes the place of the usual format in an encoder. Tables keep theirs."""
    if usual.bits not in bounded_bits or weight.role in ("vocabulary", "positions"):
        return usual
    return WeightFormat.bounded(usual.bits)


def keeps_codes(weight_format: WeightFormat) -> bool:
    """Whether it has a file's codes as they are. What is rounded here is also rotated."""
    return weight_format.bits < 8 and not weight_format.rotated
