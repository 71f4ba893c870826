"""Turns a model's ops into a flat list of native calls.

Giving each op its buffers needs only shapes. Addresses come later, in `emit`, when the calls go
into a program. An MTP head's ops follow the model's, and go into a program of their own: the two
never run at once, so they share their buffers' room.
"""

import numpy as np

from ebbtide._kernels import Kernels, MoeScratch, Nonlinearity, NormResult, Program, Rows
from ebbtide.backends.cpu.arena import Arena
from ebbtide.backends.cpu.buffers import Buffer, place_buffers
from ebbtide.backends.cpu.native_layers import (
    attention_layer,
    bare_latent_layer,
    bare_recurrent_layer,
    check_head_size,
    epilogue_of,
    latent_layer,
    moe_layer,
    recurrent_layer,
)
from ebbtide.backends.cpu.packing import PackedWeights
from ebbtide.backends.interface import TpGroup
from ebbtide.ops import Model
from ebbtide.ops.attention import AnyAttention, Attention, LatentAttention
from ebbtide.ops.experts import MoE
from ebbtide.ops.layer_inputs import GatedLayerInput, TableRows
from ebbtide.ops.recurrent import Mamba2, Recurrent
from ebbtide.ops.trace import (
    AddPositions,
    AllReduce,
    Concat,
    Embed,
    HiddenInput,
    HiddenOutput,
    LmHead,
    MatMul,
    Op,
    OutputRows,
    PostNorm,
    PreNorm,
    Scale,
)
from ebbtide.ops.vision import ImageInput
from ebbtide.ops.weights import Rope
from ebbtide.types.arrays import Float32Array
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.sizes import FLOAT_BYTES

# Rows of logits made at a time. Here the head's weights are already read far faster than they are
# used, and the logits of a 128k vocabulary take 47 MiB.
_HEAD_SLICE_ROWS = 96
# Rows that latent attention takes at a time: as many as a product does for one read of its weights.
_LATENT_WAVE_ROWS = 192
_NO_CALL = -1
_NO_ROWS = Rows(0, 0)


class Recording:
    def __init__(
        self, model: Model, kernels: Kernels, weights: PackedWeights, block_size: int
    ) -> None:
        self._ops = (*model.ops, *model.mtp_ops)
        self._first_of_mtp = len(model.ops)
        self._kernels = kernels
        self._weights = weights
        self._block_size = block_size
        self._buffers: list[Buffer] = []
        self._results: dict[Op, Buffer] = {}
        self._rounded: dict[Op, Buffer] = {}  # a product's input, where that comes as floats
        self._scratch: dict[Op, list[Buffer]] = {}
        self._angles: dict[tuple[Rope, bool], Buffer] = {}  # see `_angles_key`
        self._logits = Buffer(model.vocab_size, False, FLOAT_BYTES, 0, 0)
        self._slice_rows = _HEAD_SLICE_ROWS
        self._max_rows = 0
        self._scratch_address = 0
        for index, op in enumerate(self._ops):
            self._plan(index, op)

    def place_activations(self, scratch: Arena, max_rows: int) -> int:
        """Returns the bytes taken."""
        self._max_rows = max_rows
        return place_buffers(self._buffers, scratch, max_rows)

    def place_logits(self, scratch: Arena, max_rows: int) -> int:
        """Returns the bytes taken."""
        self._slice_rows = min(max_rows, _HEAD_SLICE_ROWS)
        num_bytes = self._slice_rows * self._logits.stride
        self._logits.offset = scratch.reserve(num_bytes)
        return num_bytes

    def emit(self, program: Program, scratch: Arena, mtp: bool = False) -> None:
        self._scratch_address = scratch.address
        for index, op in enumerate(self._ops):
            if (index >= self._first_of_mtp) == mtp:
                self._emit(program, index, op)

    def result_of(self, op: TableRows, scratch: Arena, num_rows: int) -> Float32Array:
        """With their padding. The runner fills them before the program runs."""
        return _floats(scratch, self._results[op], num_rows)

    def exchange(
        self, tp_group: TpGroup, scratch: Arena, index: int, num_rows: int, stopped: bool
    ) -> bool:
        """The program calls this at an op that involves other ranks. Returns whether to go on."""
        op = self._ops[index]
        if isinstance(op, LmHead) and op.weight.vocab_shard:
            tp_group.gather(_floats(scratch, self._logits, num_rows), op.weight.vocab_shard.bounds)
            return True
        if isinstance(op, Mamba2):
            own = _floats(scratch, self._scratch[op][1], num_rows)[:, 0]
            group = tp_group.rank // op.ranks_per_group
            by_group = np.zeros((tp_group.size // op.ranks_per_group, num_rows), np.float32)
            by_group[group] = own
            tp_group.sum(by_group.reshape(-1))
            own[:] = by_group[group] / np.float32(op.ranks_per_group)
            return True
        # A stride ends with a line that no op reads. The first row's counts the ranks that have
        # given up, so that all of them leave the step at the same point.
        rows = _floats(scratch, self._results[op.inputs[0]], max(num_rows, 1))
        rows[0, -1] = stopped
        tp_group.sum(rows.reshape(-1))
        return not rows[0, -1]

    def _plan(self, index: int, op: Op) -> None:
        """Gives the op its weights and buffers. Only one that needs scratch has a case here."""

        def new_buffer(width: int, holds_activations: bool = False) -> Buffer:
            element_bytes = self._kernels.activation_bytes if holds_activations else FLOAT_BYTES
            buffer = Buffer(width, holds_activations, element_bytes, index, index)
            if width:
                self._buffers.append(buffer)
            return buffer

        for weight in op.weights:
            self._weights.add(weight)
        for each in op.inputs:
            self._results[each].last_op = index
        # Copied even where activations are floats, so that every CPU runs the same list.
        multiplies_input = op.products and not isinstance(op, LatentAttention)
        if multiplies_input and not op.inputs[0].only_feeds_products:
            self._rounded[op] = new_buffer(op.inputs[0].width, holds_activations=True)
        if isinstance(op, Attention):
            check_head_size(op.cache.head_size)
        if isinstance(op, AnyAttention) and op.rope is not None:
            if (key := self._angles_key(op.rope, index)) not in self._angles:
                self._angles[key] = new_buffer(2 * len(op.rope.frequencies))
            self._angles[key].last_op = index
        match op:
            case AddPositions():
                self._scratch[op] = [new_buffer(op.width)]
            case MoE():
                self._scratch[op] = [new_buffer(*each) for each in _moe_scratch(op)]
            case Recurrent():
                mixed = new_buffer(bare_recurrent_layer(op).mixed_width)
                is_split = isinstance(op, Mamba2) and op.ranks_per_group > 1
                self._scratch[op] = [mixed, new_buffer(1 if is_split else 0)]
            case LatentAttention():
                layer = bare_latent_layer(op)
                floats = new_buffer(layer.floats_width)
                activations = new_buffer(layer.activations_width, holds_activations=True)
                floats.row_limit = activations.row_limit = _LATENT_WAVE_ROWS
                self._scratch[op] = [floats, activations]
            case TableRows():
                self._results[op] = new_buffer(op.width)
                self._results[op].first_op = 0
                return
            case LmHead():
                if (shard := op.weight.vocab_shard) and shard.rank:
                    self._logits.width = len(shard.tokens)
                self._results[op] = self._logits
                return
        if op.overwrites is None:
            self._results[op] = new_buffer(op.width, op.only_feeds_products)
        else:
            self._results[op] = self._results[op.overwrites]

    def _emit(self, program: Program, index: int, op: Op) -> None:
        matrix, out = self._weights.matrix, self._rows(self._results[op])
        scratch = [self._rows(buffer) for buffer in self._scratch.get(op, ())]
        x = self._rows(self._results[op.inputs[0]]) if op.inputs else _NO_ROWS
        if op in self._rounded:
            floats, x = x, self._rows(self._rounded[op])
            program.add_to_activations(op.inputs[0].width, floats, x, op.outputs_only)
        match op:
            case Embed(table=table):
                own = table.vocab_shard.tokens if table.vocab_shard else range(table.num_outputs)
                program.add_embed(matrix(table), out, op.scale, own.start, own.stop)
            case AddPositions():
                program.add_positions(matrix(op.table), op.table.num_outputs, scratch[0], out)
            case PreNorm() | PostNorm():
                self._emit_norm(program, op, x, out)
            case MatMul():
                self._emit_matmul(program, op, x)
            case MoE():
                scores, grouped, inner, *others = scratch
                moe_scratch = MoeScratch(scores, grouped, inner, self._max_rows, *others)
                scored = self._rows(self._results[op.router_input]) if op.router_input else x
                layer, adds = moe_layer(op, self._weights, scored), op.residual is not None
                program.add_experts(layer, moe_scratch, x, out, adds, op.outputs_only)
            case Recurrent():
                mixed, mean_squares = scratch
                call = _NO_CALL if mean_squares is _NO_ROWS else index
                recurrent = recurrent_layer(op, self._weights.vectors)
                program.add_recurrent(recurrent, op.layer, x, mixed, out, call, mean_squares)
            case TableRows():
                pass  # see `result_of`
            case GatedLayerInput():
                self._emit_layer_input(program, op, x, out)
            case Scale():
                factor = self._weights.vectors.address(op.factor)
                program.add_scale(op.width, factor, out, op.outputs_only)
            case HiddenInput():
                program.add_hidden_input(op.width, out)
            case HiddenOutput():
                program.add_hidden_output(op.width, x, op.outputs_only)
            case ImageInput():
                program.add_image_input(op.width, op.part, out)
            case Concat():
                right = self._rows(self._results[op.right])
                program.add_concat(x, op.left.width, right, op.right.width, out, op.outputs_only)
            case Attention():
                self._emit_attention(program, index, op, x, out)
            case LatentAttention():
                self._emit_latent_attention(program, index, op, x, out)
            case OutputRows():
                program.add_output_rows(x, out)
            case AllReduce():
                program.add_host_call(index, op.outputs_only)
                if op.residual is not None:
                    program.add_residual(op.width, x, out, op.outputs_only)
            case LmHead(weight=weight):
                shard, rows = weight.vocab_shard, self._slice_rows
                gather, samples = (index, shard.rank == 0) if shard else (_NO_CALL, True)
                cap = op.softcap or 0
                program.add_head(x, matrix(weight), out, rows, cap, gather, samples, op.scale)
            case _:
                raise ModelLoadError(f"the CPU backend cannot run the model's {op.name} op.")

    def _emit_norm(self, program: Program, op: PreNorm | PostNorm, x: Rows, out: Rows) -> None:
        result = NormResult.ACTIVATIONS
        if isinstance(op, PostNorm):
            result = NormResult.FLOATS if op.residual is None else NormResult.ADDED
        vectors = self._weights.vectors
        addresses = vectors.weight_address(op.norm), vectors.bias_address(op.norm)
        program.add_norm(*addresses, op.width, op.norm.epsilon, result, x, out, op.outputs_only)

    def _emit_layer_input(
        self, program: Program, op: GatedLayerInput, gate: Rows, out: Rows
    ) -> None:
        column = op.layer * op.width
        program.add_layer_input(
            self._weights.vectors.weight_address(op.norm),
            op.width,
            op.norm.epsilon,
            Nonlinearity[op.activation.upper()],
            op.table_scale,
            op.scale,
            gate,
            self._rows(self._results[op.projected], column),
            self._rows(self._results[op.looked_up], column),
            out,
            op.outputs_only,
        )

    def _emit_matmul(self, program: Program, op: MatMul, x: Rows) -> None:
        epilogue, nonlinearity = epilogue_of(op.weight, adds=op.residual is not None)
        parts = [
            (matrix, self._rows(self._results[op], column))
            for column, matrix in self._weights.segments(op.weight)
        ]
        program.add_linear(x, parts, epilogue, nonlinearity, op.scale, op.outputs_only)

    def _emit_attention(
        self, program: Program, index: int, op: Attention, qkv: Rows, out: Rows
    ) -> None:
        angles = self._emit_angles(program, index, op.rope)
        layer = attention_layer(op, self._weights.vectors, self._block_size)
        if op.cache.dtype == "float16":
            layer.store_float16(self._kernels)
        which_rows = op.outputs_only, op.qkv.outputs_only, op.bidirectional_images
        program.add_attention(layer, op.group, op.layer, qkv, angles, out, *which_rows)

    def _emit_latent_attention(
        self, program: Program, index: int, op: LatentAttention, queries: Rows, out: Rows
    ) -> None:
        angles = self._emit_angles(program, index, op.rope)
        latent = latent_layer(op, self._weights)
        floats, activations = self._scratch[op]
        latents, wave_rows = self._rows(self._results[op.latents]), floats.num_rows(self._max_rows)
        latent.set_rows(latents, self._rows(floats), self._rows(activations), wave_rows)
        layer = latent.attention_layer(self._block_size, op.cache.element_bytes, op.scale)
        if op.cache.dtype == "float16":
            layer.store_float16(self._kernels)
        place = op.group, op.layer
        program.add_latent_attention(layer, latent, *place, queries, angles, out, op.outputs_only)

    def _emit_angles(self, program: Program, index: int, rope: Rope | None) -> Rows:
        """The first layer that needs them has them made."""
        if rope is None:
            return _NO_ROWS
        buffer = self._angles[self._angles_key(rope, index)]
        if buffer.first_op == index:
            program.add_angles(rope.frequencies.tolist(), rope.scale, self._rows(buffer), rope.axes)
        return self._rows(buffer)

    def _angles_key(self, rope: Rope, index: int) -> tuple[Rope, bool]:
        """The layers of one program share their angles."""
        return rope, index >= self._first_of_mtp

    def _rows(self, buffer: Buffer, column: int = 0) -> Rows:
        if not buffer.width:
            return _NO_ROWS
        offset = buffer.offset + column * buffer.element_bytes
        return Rows(self._scratch_address + offset, buffer.stride)


def _moe_scratch(op: MoE) -> list[tuple[int, bool]]:
    """The width of each buffer of a `MoeScratch`, and whether it holds activations."""
    ups = [op.experts[0][0], *(op.shared or ())[:1]]
    latent_width = op.latent[0].num_outputs if op.latent else 0
    return [
        (op.router.num_outputs, False),
        (max(op.width, latent_width), False),
        (max(up.num_outputs for up in ups), True),
        (len(op.experts) + op.num_groups if op.scoring == "sigmoid" else 0, False),
        (latent_width, True),
        (latent_width, False),
    ]


def _floats(scratch: Arena, buffer: Buffer, num_rows: int) -> Float32Array:
    """With their padding."""
    data = scratch.memory[buffer.offset : buffer.offset + num_rows * buffer.stride]
    return data.view(np.float32).reshape(num_rows, -1)
