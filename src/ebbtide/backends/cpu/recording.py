"""Records a model's forward pass as a flat list of native calls.

Recording needs only shapes. Addresses come later, in `emit`, when the calls go into a program.
"""

from collections.abc import Callable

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
from ebbtide.backends.cpu.exchanges import Exchanges
from ebbtide.backends.cpu.packing import PackedWeights
from ebbtide.ops import Activation, Attention, GatedLinear, Linear, Mixture, Model, Norm, Rope
from ebbtide.types.errors import ModelLoadError

_FLOAT_BYTES = 4
# Rows of logits made at a time. Here the head's weights are already read far faster than they are
# used, and the logits of a 128k vocabulary take 47 MiB.
_HEAD_SLICE_ROWS = 96
_NO_GATHER = -1


class Recording:
    """Implements `ops.Ops`."""

    def __init__(
        self, model: Model, kernels: Kernels, weights: PackedWeights, block_size: int
    ) -> None:
        self._cache_specs = model.cache_specs
        self._activation_bytes = kernels.activation_bytes
        self._weights = weights
        self._block_size = block_size
        self._calls: list[Callable[[Program], None]] = []
        self._buffers: list[Buffer] = []
        self._angles: dict[Rope, Buffer] = {}
        self._logits = Buffer(model.vocab_size, False, _FLOAT_BYTES, True, 0, 0)
        self._slice_rows = _HEAD_SLICE_ROWS
        self._max_rows = 0
        self._scratch_address = 0
        self.exchanges = Exchanges()
        model.forward(self)

    def embed(self, table: Linear, scale: float = 1.0) -> Buffer:
        self._weights.add_matrix(table)
        out = self._floats(table.parts[0].shape[1], outputs_only=False)
        tokens = table.share.tokens if table.share else range(table.parts[0].shape[0])

        def call(program: Program) -> None:
            matrix = self._weights.matrix(table)
            program.add_embed(matrix, self._rows(out), scale, tokens.start, tokens.stop)

        self._record(call)
        return out

    def add_positions(self, x: Buffer, table: Linear) -> Buffer:
        self._weights.add_matrix(table)
        found = self._floats(x.width, outputs_only=False)

        def call(program: Program) -> None:
            rows = self._rows(found), self._rows(x)
            program.add_positions(self._weights.matrix(table), table.parts[0].shape[0], *rows)

        self._record(call, x)
        return x

    def norm(self, x: Buffer, norm: Norm) -> Buffer:
        out = self._activations(x.width, x.outputs_only)
        return self._normalize(x, norm, NormResult.ACTIVATIONS, out)

    def post_norm(self, x: Buffer, norm: Norm, residual: Buffer | None = None) -> Buffer:
        if residual is not None:
            return self._normalize(x, norm, NormResult.ADDED, residual)
        return self._normalize(x, norm, NormResult.FLOATS, self._floats(x.width, x.outputs_only))

    def linear(self, x: Buffer, weight: Linear, residual: Buffer | None = None) -> Buffer:
        x = self._as_activations(x)
        if residual is not None:
            return self._product(x, weight, Epilogue.ADD, residual)
        width = sum(part.shape[0] for part in weight.parts)
        if weight.activation is None:
            return self._product(x, weight, Epilogue.STORE, self._floats(width, x.outputs_only))
        out = self._activations(width, x.outputs_only)
        return self._product(x, weight, Epilogue.ACTIVATED, out)

    def gated_linear(self, x: Buffer, weight: GatedLinear) -> Buffer:
        x = self._as_activations(x)
        out = self._activations(weight.gate.shape[0], x.outputs_only)
        return self._product(x, weight, Epilogue.GATED, out)

    def experts(self, x: Buffer, mixture: Mixture, residual: Buffer | None = None) -> Buffer:
        x = self._as_activations(x)
        self._weights.add_matrix(mixture.router)
        for expert in mixture.experts:
            self._weights.add_matrix(expert.gate_up)
            self._weights.add_matrix(expert.down)
        first = mixture.experts[0].gate_up
        scores = self._floats(len(mixture.experts), x.outputs_only)
        grouped = self._floats(x.width, x.outputs_only)
        inner = self._activations(first.gate.shape[0], x.outputs_only)
        out = residual or self._floats(x.width, x.outputs_only)

        def call(program: Program) -> None:
            matrix = self._weights.matrix
            program.add_experts(
                router=matrix(mixture.router),
                experts=[(matrix(each.gate_up), matrix(each.down)) for each in mixture.experts],
                nonlinearity=_nonlinearity(first.activation),
                top_k=mixture.top_k,
                renormalize=mixture.renormalize,
                scratch=(self._rows(scores), self._rows(grouped), self._rows(inner)),
                scratch_rows=self._max_rows,
                input=self._rows(x),
                output=self._rows(out),
                adds=residual is not None,
                outputs_only=x.outputs_only,
            )

        self._record(call, x, out)
        return out

    def attention(self, qkv: Buffer, layer: Attention, outputs_only: bool = False) -> Buffer:
        spec = self._cache_specs[layer.group]
        if spec.head_size > MAX_HEAD_SIZE:
            raise ModelLoadError(
                f"the model's heads have {spec.head_size:,} elements; "
                f"the CPU kernels take at most {MAX_HEAD_SIZE}."
            )
        angles = None if layer.rope is None else self._angles_of(layer.rope)
        out = self._activations(layer.num_heads * spec.head_size, outputs_only)
        vectors = self._weights.vectors
        for norm in filter(None, (layer.query_norm, layer.key_norm)):
            vectors.add_norm(norm)

        def call(program: Program) -> None:
            native_layer = AttentionLayer(
                num_heads=layer.num_heads,
                num_kv_heads=spec.num_kv_heads,
                head_size=spec.head_size,
                block_size=self._block_size,
                window=spec.sliding_window or 0,
                element_bytes=spec.element_bytes,
                scale=layer.scale,
                num_frequencies=len(layer.rope.frequencies) if layer.rope else 0,
                soft_cap=layer.score_cap or 0,
                query_norm_address=vectors.weight_address(layer.query_norm),
                key_norm_address=vectors.weight_address(layer.key_norm),
                norm_epsilon=layer.query_norm.epsilon if layer.query_norm else 0,
            )
            rows = self._rows(qkv), self._rows(angles) if angles else Rows(0, 0), self._rows(out)
            program.add_attention(native_layer, layer.group, layer.layer, *rows, outputs_only)

        self._record(call, *filter(None, (qkv, angles)))
        return out

    def output_rows(self, x: Buffer) -> Buffer:
        out = self._new_buffer(x.width, x.holds_activations, outputs_only=True)
        self._record(lambda p: p.add_output_rows(self._rows(x), self._rows(out)), x)
        return out

    def sum_over_ranks(self, x: Buffer, residual: Buffer | None = None) -> Buffer:
        exchange = self.exchanges.add_sum(x)
        self._record(lambda p: p.add_host_call(exchange, x.outputs_only), x)
        if residual is None:
            return x

        def call(program: Program) -> None:
            program.add_residual(x.width, self._rows(x), self._rows(residual), x.outputs_only)

        self._record(call, x, residual)
        return residual

    def head(self, x: Buffer, weight: Linear, cap: float | None = None) -> None:
        x = self._as_activations(x)
        self._weights.add_matrix(weight)
        gather, samples = _NO_GATHER, True
        if (share := weight.share) is not None:
            gather, samples = self.exchanges.add_gather(self._logits, share.bounds), share.rank == 0
            if not samples:
                self._logits.width = len(share.tokens)

        def call(program: Program) -> None:
            matrix, logits = self._weights.matrix(weight), self._rows(self._logits)
            rows = self._slice_rows
            program.add_head(self._rows(x), matrix, logits, rows, cap or 0, gather, samples)

        self._record(call, x)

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
        for call in self._calls:
            call(program)
        # The calls refer back to this object, and a cycle would keep the weights' memory alive.
        self._calls.clear()

    def _normalize(self, x: Buffer, norm: Norm, result: NormResult, out: Buffer) -> Buffer:
        vectors = self._weights.vectors
        vectors.add_norm(norm)

        def call(program: Program) -> None:
            addresses = vectors.weight_address(norm), vectors.bias_address(norm)
            rows = self._rows(x), self._rows(out)
            program.add_norm(*addresses, x.width, norm.epsilon, result, *rows, x.outputs_only)

        self._record(call, x, out)
        return out

    def _as_activations(self, x: Buffer) -> Buffer:
        """Copies even where activations are floats, so that every CPU runs the same list."""
        if x.holds_activations:
            return x
        out = self._activations(x.width, x.outputs_only)

        def call(program: Program) -> None:
            program.add_to_activations(x.width, self._rows(x), self._rows(out), x.outputs_only)

        self._record(call, x)
        return out

    def _product(
        self, x: Buffer, weight: Linear | GatedLinear, epilogue: Epilogue, out: Buffer
    ) -> Buffer:
        self._weights.add_matrix(weight)

        def call(program: Program) -> None:
            nonlinearity = _nonlinearity(weight.activation)
            for column, matrix in self._weights.segments(weight):
                rows = self._rows(out, column)
                program.add_linear(
                    self._rows(x), matrix, epilogue, nonlinearity, rows, x.outputs_only
                )

        self._record(call, x, out)
        return out

    def _angles_of(self, rope: Rope) -> Buffer:
        if rope not in self._angles:
            frequencies = rope.frequencies.tolist()
            out = self._floats(2 * len(frequencies), outputs_only=False)
            self._record(lambda p: p.add_angles(frequencies, rope.scale, self._rows(out)))
            self._angles[rope] = out
        return self._angles[rope]

    def _floats(self, width: int, outputs_only: bool) -> Buffer:
        return self._new_buffer(width, False, outputs_only)

    def _activations(self, width: int, outputs_only: bool) -> Buffer:
        return self._new_buffer(width, True, outputs_only)

    def _new_buffer(self, width: int, holds_activations: bool, outputs_only: bool) -> Buffer:
        """A buffer that the next recorded call writes."""
        element_bytes = self._activation_bytes if holds_activations else _FLOAT_BYTES
        now = len(self._calls)
        self._buffers.append(
            Buffer(width, holds_activations, element_bytes, outputs_only, now, now)
        )
        return self._buffers[-1]

    def _record(self, call: Callable[[Program], None], *used: Buffer) -> None:
        for buffer in used:
            buffer.last_call = len(self._calls)
        self._calls.append(call)

    def _rows(self, buffer: Buffer, column: int = 0) -> Rows:
        offset = buffer.offset + column * buffer.element_bytes
        return Rows(self._scratch_address + offset, buffer.stride)


def _nonlinearity(activation: Activation | None) -> Nonlinearity:
    """An epilogue without one is given any."""
    return Nonlinearity[(activation or "silu").upper()]
