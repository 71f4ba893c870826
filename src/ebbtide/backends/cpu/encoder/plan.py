"""An encoder's steps, their phases, and the rooms of scratch in which their tensors lie.

Planning needs only shapes. A step is made when the weights have addresses, in `record`.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from ebbtide._kernels import STRIP_WIDTH, EncoderProgram, EncoderStep, Kernels, Tensor
from ebbtide.backends.cpu.buffers import Buffer, share_rooms
from ebbtide.backends.cpu.packing import PackedWeights
from ebbtide.ops.encoder import PER_SEQUENCE, Encoder
from ebbtide.ops.trace import Op
from ebbtide.types.sizes import FLOAT_BYTES

_Shared = TypeVar("_Shared")


@dataclass(eq=False)
class EncoderBuffer(Buffer):
    """Its life is counted in steps."""

    # As `Encoder.rows_per_result`, or a row for each tile of keys and values.
    rows_per_result: int | Literal["tile"] = 1
    is_whole: bool = False  # it outlives a phase, and so has every row, and not only a wave's
    tensor: Tensor = Tensor(room=-1, stride=0, is_whole=False)  # noqa: RUF009


NO_BUFFER = EncoderBuffer(0, False, 0, 0, 0)


class _Step(NamedTuple):
    make: Callable[..., EncoderStep]  # takes the tensors of the buffers
    buffers: Sequence[EncoderBuffer]
    outputs: int  # a bit for each that needs it


class _Phase(NamedTuple):
    rows_per_result: int
    first_step: int
    steps: list[_Step]
    read_across: Sequence[EncoderBuffer]


class _Room(NamedTuple):
    rows_per_result: int | Literal["tile"]
    stride: int
    is_whole: bool


class Plan:
    def __init__(
        self, encoder: Encoder, kernels: Kernels, weights: PackedWeights, input_names: Iterable[str]
    ) -> None:
        self.encoder = encoder
        self.kernels = kernels
        self.weights = weights
        # By name, their numbers among the arrays of a pass.
        self.inputs = {name: at for at, name in enumerate(input_names, len(encoder.outputs))}
        self.results: dict[Op, EncoderBuffer] = {}
        self._shared: dict[Hashable, Any] = {}
        self._buffers: list[EncoderBuffer] = []
        self._phases: list[_Phase] = []
        self._rooms: list[_Room] = []
        self._num_steps = 0
        self._needed_by = _needed_by(encoder)

    def once(self, key: Hashable, make: Callable[[], _Shared]) -> _Shared:
        """For what several ops share, such as the angles of RoPE."""
        if key not in self._shared:
            self._shared[key] = make()
        shared: _Shared = self._shared[key]
        return shared

    def new_buffer(self, op: Op, width: int, holds_activations: bool = False) -> EncoderBuffer:
        """With the rows of `op`, for the next step."""
        element_bytes = self.kernels.activation_bytes if holds_activations else FLOAT_BYTES
        step = self._num_steps
        buffer = EncoderBuffer(width, holds_activations, element_bytes, step, step)
        buffer.rows_per_result = self.encoder.rows_per_result[op]
        self._buffers.append(buffer)
        return buffer

    def result_of(self, op: Op) -> EncoderBuffer:
        """Call it first for the step that writes it."""
        if op not in self.results:
            if op.overwrites is None:
                self.results[op] = self.new_buffer(op, op.width, op.only_feeds_products)
            else:
                self.results[op] = self.results[op.overwrites]
        return self.results[op]

    def add(
        self,
        op: Op,
        make: Callable[..., EncoderStep],
        *buffers: EncoderBuffer,
        read_across: Sequence[EncoderBuffer] = (),
        outputs: int | None = None,
    ) -> None:
        """Adds a step over the rows of `op`. Of the buffers `read_across`, it reads other rows."""
        rows = self.encoder.rows_per_result[op]
        if read_across or not self._phases or self._phases[-1].rows_per_result != rows:
            self._phases.append(_Phase(rows, self._num_steps, [], read_across))
        phase = self._phases[-1]
        phase.steps.append(_Step(make, buffers, outputs or self._needed_by[op]))
        for buffer in buffers:
            if buffer is not NO_BUFFER:
                buffer.last_op = self._num_steps
                buffer.is_whole |= buffer.first_op < phase.first_step
        self._num_steps += 1

    def place(self) -> None:
        """Call it after the last step. Buffers share a room only if their rows line up, or one
        wave would overwrite what another has yet to read."""
        for phase in self._phases:
            for buffer in phase.read_across:
                buffer.last_op = max(buffer.last_op, phase.first_step + len(phase.steps) - 1)
        kinds: dict[_Room, list[EncoderBuffer]] = defaultdict(list)
        for buffer in self._buffers:
            kinds[_Room(buffer.rows_per_result, buffer.stride, buffer.is_whole)].append(buffer)
        for kind, buffers in kinds.items():
            for room in share_rooms(buffers, lambda buffer: buffer.stride):
                for buffer in room:
                    buffer.tensor = Tensor(len(self._rooms), buffer.stride, buffer.is_whole)
                self._rooms.append(kind)

    def room_sizes(self, num_rows: int, num_sequences: int, wave_rows: int) -> list[int]:
        """In bytes, for a batch. None shrinks as the batch grows."""
        sizes = []
        for rows_per_result, stride, is_whole in self._rooms:
            if rows_per_result == "tile":
                count = (num_rows + (STRIP_WIDTH - 1) * num_sequences) // STRIP_WIDTH
            elif rows_per_result == PER_SEQUENCE:
                count = num_sequences
            else:
                count = num_rows // rows_per_result
            sizes.append(stride * (count if is_whole else min(count, wave_rows)))
        return sizes

    def record(self, program: EncoderProgram) -> None:
        for phase in self._phases:
            program.add_phase(phase.rows_per_result)
            for make, buffers, outputs in phase.steps:
                program.add(make(*(buffer.tensor for buffer in buffers)), outputs)


def _needed_by(encoder: Encoder) -> dict[Op, int]:
    """For each op, a bit for each output that needs it."""
    needed_by: dict[Op, int] = defaultdict(int)
    for number, op in enumerate(encoder.outputs.values()):
        needed_by[op] |= 1 << number
    for op in reversed(encoder.ops):
        for each in op.inputs:
            needed_by[each] |= needed_by[op]
    return needed_by
