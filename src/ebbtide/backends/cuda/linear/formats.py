"""Which format each matrix is kept in on a GPU. It follows from shapes and headers alone."""

import math
from typing import Literal, NamedTuple, cast

from ebbtide.backends.cuda.kernels.weight_tiles import BLOCK, IQ4_LEVELS, WHOLE_ROW, Codes, Format
from ebbtide.config.model import Quantization
from ebbtide.ops.weights import SENSITIVE_ROLES, UNQUANTIZED_ROLES, Role
from ebbtide.types.quantized import GroupFormat, ScaledFormat, TensorSource, is_grouped, is_scaled
from ebbtide.types.sizes import round_up
from ebbtide.weights import mxfp4
from ebbtide.weights.views import whole_of

LEAST_GROUP = 16
_WIDEST_TILE = 128  # in inputs. A group divides a tile, or a tile the group.
_ROUNDED_GROUP = 64


class Choice(NamedTuple):
    """A format, and how a matrix is read for it."""

    format: Format
    reader: Literal["floats", "scaled", "grouped"] = "floats"
    order: bytes = b""  # equal where the inputs are gathered alike


def floats(part: TensorSource) -> Choice:
    return Choice(Format("float", part.shape[1]))


def choose_format(part: TensorSource, role: Role, quantization: Quantization | None) -> Choice:
    """A file's codes stay as they are, unless `int4` is asked for and they have 8 bits."""
    if role in UNQUANTIZED_ROLES:
        return floats(part)
    whole, unit = whole_of(part)
    kept, is_small = None, False
    if is_scaled(whole):
        kept = _of_scaled(whole.scaled_format, whole.shape[1], part.shape[1], unit)
        is_small = whole.scaled_format.codes == "int4"
    elif is_grouped(part):
        kept = _of_grouped(part.group_format, part.shape[1])
        is_small = part.group_format.bits < 8
    num_places = round_up(part.shape[1], BLOCK)
    if quantization == "int4" and not (kept and is_small):
        codes: Codes = "int5" if role in SENSITIVE_ROLES else "int4"
        return Choice(Format(codes, num_places, _ROUNDED_GROUP, "offsets"))
    if kept is not None:
        return kept
    return Choice(Format("int8", num_places)) if quantization else floats(part)


def _of_scaled(stored: ScaledFormat, whole_width: int, width: int, unit: int) -> Choice | None:
    """For `width` of the columns, in runs of multiples of `unit`. None if groups are too small."""
    shift: Literal["zeros"] | None = "zeros" if stored.has_zeros else None
    if stored.group_size >= whole_width:
        size = WHOLE_ROW if shift else 0
        return Choice(Format(stored.codes, round_up(width, BLOCK), size, shift), "scaled")
    size, grouping = math.gcd(stored.group_size, unit), stored.grouping
    if size % _WIDEST_TILE:
        size = math.gcd(size, _WIDEST_TILE)
    if grouping is not None and (unit or not grouping.is_even or size < LEAST_GROUP):
        # It has any number of each group's inputs, and pads them to small groups of its own.
        num_groups = min(-(-whole_width // stored.group_size), width)
        width, size = width + (LEAST_GROUP - 1) * num_groups, LEAST_GROUP
    if size < LEAST_GROUP:
        return None
    kept = Format(stored.codes, round_up(width, BLOCK), size, shift, grouping is not None)
    return Choice(kept, "scaled", grouping.digest if grouping else b"")


def _of_grouped(stored: GroupFormat, width: int) -> Choice:
    num_places, size = round_up(width, BLOCK), stored.group_size
    if stored.levels:
        assert stored.levels in (mxfp4.LEVELS, IQ4_LEVELS)
        return Choice(
            Format("iq4" if stored.table_is_wide else "e2m1", num_places, size), "grouped"
        )
    shift: Literal["offsets"] | None = "offsets" if stored.has_offsets else None
    return Choice(Format(cast(Codes, f"int{stored.bits}"), num_places, size, shift), "grouped")
