"""The two passes of a multi-token prediction (MTP) head.

Within each of the model's steps it fills its own KV for the step's rows. A guess is a pass of its
own, with one row for each sequence.
"""

from collections.abc import Sequence

import torch

from ebbtide.backends.cuda.executors.recurrent import states_and_chunks
from ebbtide.backends.cuda.kernels.recurrent.hidden import keep_rows, rows_before
from ebbtide.backends.cuda.step.forward import Executor, Forward
from ebbtide.ops import Model
from ebbtide.ops.attention import AnyAttention
from ebbtide.ops.trace import AllReduce, HiddenInput, HiddenOutput, Op, trace


def with_head_filled(model: Model) -> Sequence[Op]:
    """The model's ops, and after its hidden rows those of the head that lead to its KV."""
    if not model.mtp_ops:
        return model.ops
    ops = model.mtp_ops
    end = max(at for at, op in enumerate(ops) if isinstance(op, AnyAttention))
    # A collective ends it, so that once rank 0's step is over every rank's KV can be saved.
    last = next((op for op in ops[end:] if isinstance(op, AllReduce)), ops[end])
    cut = 1 + next(at for at, op in enumerate(model.ops) if isinstance(op, HiddenOutput))
    return (*model.ops[:cut], *trace(last), *model.ops[cut:])


def _hand_over(forward: Forward, op: HiddenOutput, hidden: torch.Tensor) -> torch.Tensor:
    states, chunks = states_and_chunks(forward)
    slots = forward.inputs.slots
    forward.once(HiddenInput, lambda: rows_before(hidden, slots, states.hidden, chunks))
    keep_rows(hidden, states.hidden, chunks)
    return hidden


def _take_rows(forward: Forward, op: HiddenInput) -> torch.Tensor:
    """Those that the model has handed over, or in a guess those that were kept."""
    states, chunks = states_and_chunks(forward)
    slots = forward.inputs.slots
    return forward.once(HiddenInput, lambda: rows_before(None, slots, states.hidden, chunks))


def _keep_guess(forward: Forward, op: HiddenOutput, hidden: torch.Tensor) -> torch.Tensor:
    """Every row of a guess is an output. Padding has the slot -1, and so the spare last row."""
    guessed = states_and_chunks(forward)[0].hidden.guessed
    places = forward.inputs.slots[: hidden.shape[0]].remainder(guessed.shape[0]).long()
    guessed.index_copy_(0, places, hidden)
    return hidden


EXECUTORS: dict[type[Op], Executor] = {
    HiddenOutput: Executor(_hand_over),
    HiddenInput: Executor(_take_rows),
}
GUESS_EXECUTORS: dict[type[Op], Executor] = {HiddenOutput: Executor(_keep_guess)}
