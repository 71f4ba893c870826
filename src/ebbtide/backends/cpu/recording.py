"""Turns a model's ops into a flat list of native calls.

Giving each op its buffers needs only shapes. Addresses come later, in `emit`, when the calls go
into a program.
"""

import numpy as np

from ebbtide._kernels import (
    MAX_HEAD_SIZE,
    AttentionLayer,
    Epilogue,
    Kernels,
    Nonlinearity,
    NormResult,
    Program,
    Rows,
)
from ebbtide.backends.cpu.arena import Arena
from ebbtide.backends.cpu.buffers import Buffer, place_buffers
from ebbtide.backends.cpu.packing import PackedWeights
from ebbtide.backends.interface import TpGroup
from ebbtide.ops import Model
from ebbtide.ops.trace import (
    AddPositions,
    AllReduce,
    Attention,
    Embed,
    LmHead,
    MatMul,
    MoE,
    Op,
    OutputRows,
    PostNorm,
    PreNorm,
)
from ebbtide.ops.weights import Linear, Rope
from ebbtide.types.arrays import Float32Array
from ebbtide.types.errors import ModelLoadError

_FLOAT_BYTES = 4
# Rows of logits made at a time. Here the head's weights are already read far faster than they are
# used, and the logits of a 128k vocabulary take 47 MiB.
_HEAD_SLICE_ROWS = 96
_NO_GATHER = -1


class Recording:
    def __init__(
        self, model: Model, kernels: Kernels, weights: PackedWeights, block_size: int
    ) -> None:
        self._ops = model.ops
        self._activation_bytes = kernels.activation_bytes
        self._weights = weights
        self._block_size = block_size
        self._buffers: list[Buffer] = []
        self._results: dict[Op, Buffer] = {}
        self._rounded: dict[Op, Buffer] = {}  # a product's input, where that comes as floats
        self._scratch: dict[Op, list[Buffer]] = {}
        self._angles: dict[Rope, Buffer] = {}
        self._logits = Buffer(model.vocab_size, False, _FLOAT_BYTES, 0, 0)
        self._slice_rows = _HEAD_SLICE_ROWS
        self._max_rows = 0
        self._scratch_address = 0
        for index, op in enumerate(model.ops):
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

    def emit(self, program: Program, scratch: Arena) -> None:
        self._scratch_address = scratch.address
        for index, op in enumerate(self._ops):
            self._emit(program, index, op)

    def exchange(
        self, tp_group: TpGroup, scratch: Arena, index: int, num_rows: int, stopped: bool
    ) -> bool:
        """The program calls this at an op that involves other ranks. Returns whether to go on."""
        op = self._ops[index]
        if isinstance(op, LmHead) and op.weight.vocab_shard:
            tp_group.gather(_floats(scratch, self._logits, num_rows), op.weight.vocab_shard.bounds)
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
            element_bytes = self._activation_bytes if holds_activations else _FLOAT_BYTES
            self._buffers.append(Buffer(width, holds_activations, element_bytes, index, index))
            return self._buffers[-1]

        for weight in op.weights:
            self._weights.add(weight)
        for each in op.inputs:
            self._results[each].last_op = index
        # Copied even where activations are floats, so that every CPU runs the same list.
        if op.products and not op.inputs[0].only_feeds_products:
            self._rounded[op] = new_buffer(op.inputs[0].width, holds_activations=True)
        match op:
            case AddPositions():
                self._scratch[op] = [new_buffer(op.width)]
            case MoE():
                scores, grouped = new_buffer(len(op.experts)), new_buffer(op.width)
                inner = new_buffer(op.experts[0][0].num_outputs, holds_activations=True)
                self._scratch[op] = [scores, grouped, inner]
            case Attention() if op.cache.head_size > MAX_HEAD_SIZE:
                raise ModelLoadError(
                    f"the model's heads have {op.cache.head_size:,} elements; "
                    f"the CPU kernels take at most {MAX_HEAD_SIZE}."
                )
            case Attention(rope=Rope() as rope):
                if rope not in self._angles:
                    self._angles[rope] = new_buffer(2 * len(rope.frequencies))
                self._angles[rope].last_op = index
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
        x = self._rows(self._results[op.inputs[0]]) if op.inputs else Rows(0, 0)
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
                program.add_experts(
                    router=matrix(op.router),
                    experts=[(matrix(gated), matrix(down)) for gated, down in op.experts],
                    nonlinearity=_nonlinearity(op.experts[0][0]),
                    top_k=op.top_k,
                    renormalize=op.renormalize,
                    scratch=(scratch[0], scratch[1], scratch[2]),
                    scratch_rows=self._max_rows,
                    input=x,
                    output=out,
                    adds=op.residual is not None,
                    outputs_only=op.outputs_only,
                )
            case Attention():
                self._emit_attention(program, index, op, x, out)
            case OutputRows():
                program.add_output_rows(x, out)
            case AllReduce():
                program.add_host_call(index, op.outputs_only)
                if op.residual is not None:
                    program.add_residual(op.width, x, out, op.outputs_only)
            case LmHead(weight=weight):
                shard, rows = weight.vocab_shard, self._slice_rows
                gather, samples = (index, shard.rank == 0) if shard else (_NO_GATHER, True)
                program.add_head(x, matrix(weight), out, rows, op.softcap or 0, gather, samples)
            case _:
                raise ModelLoadError(f"the CPU backend cannot run the model's {op.name} op.")

    def _emit_norm(self, program: Program, op: PreNorm | PostNorm, x: Rows, out: Rows) -> None:
        result = NormResult.ACTIVATIONS
        if isinstance(op, PostNorm):
            result = NormResult.FLOATS if op.residual is None else NormResult.ADDED
        vectors = self._weights.vectors
        addresses = vectors.weight_address(op.norm), vectors.bias_address(op.norm)
        program.add_norm(*addresses, op.width, op.norm.epsilon, result, x, out, op.outputs_only)

    def _emit_matmul(self, program: Program, op: MatMul, x: Rows) -> None:
        epilogue = Epilogue.STORE if op.residual is None else Epilogue.ADD
        if op.weight.activation is not None:
            epilogue = Epilogue.GATED if op.weight.gated else Epilogue.ACTIVATED
        for column, matrix in self._weights.segments(op.weight):
            out = self._rows(self._results[op], column)
            program.add_linear(x, matrix, epilogue, _nonlinearity(op.weight), out, op.outputs_only)

    def _emit_attention(
        self, program: Program, index: int, op: Attention, qkv: Rows, out: Rows
    ) -> None:
        angles = Rows(0, 0)
        if op.rope is not None:
            angles = self._rows(self._angles[op.rope])
            if self._angles[op.rope].first_op == index:
                program.add_angles(op.rope.frequencies.tolist(), op.rope.scale, angles)
        query_norm, key_norm = op.qk_norms or (None, None)
        layer = AttentionLayer(
            num_heads=op.num_heads,
            num_kv_heads=op.cache.num_kv_heads,
            head_size=op.cache.head_size,
            block_size=self._block_size,
            window=op.cache.sliding_window or 0,
            element_bytes=op.cache.element_bytes,
            scale=op.scale,
            num_frequencies=len(op.rope.frequencies) if op.rope else 0,
            soft_cap=op.softcap or 0,
            query_norm_address=self._weights.vectors.weight_address(query_norm),
            key_norm_address=self._weights.vectors.weight_address(key_norm),
            norm_epsilon=query_norm.epsilon if query_norm else 0,
        )
        program.add_attention(layer, op.group, op.layer, qkv, angles, out, op.outputs_only)

    def _rows(self, buffer: Buffer, column: int = 0) -> Rows:
        offset = buffer.offset + column * buffer.element_bytes
        return Rows(self._scratch_address + offset, buffer.stride)


def _nonlinearity(weight: Linear) -> Nonlinearity:
    """An epilogue without one is given any."""
    return Nonlinearity[(weight.activation or "silu").upper()]


def _floats(scratch: Arena, buffer: Buffer, num_rows: int) -> Float32Array:
    """With their padding."""
    data = scratch.memory[buffer.offset : buffer.offset + num_rows * buffer.stride]
    return data.view(np.float32).reshape(num_rows, -1)
