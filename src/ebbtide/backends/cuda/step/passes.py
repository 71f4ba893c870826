"""What a decoder's forward pass and an encoder's have in common."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar, cast

from ebbtide.backends.cuda.kernels.common import MAX_HEAD_SIZE
from ebbtide.ops.trace import Op
from ebbtide.types.errors import ModelLoadError

Shared = TypeVar("Shared")


class SharedByLayers:
    @cached_property
    def _shared(self) -> dict[object, object]:
        return {}

    def once(self, key: object, make: Callable[[], Shared]) -> Shared:
        """For what several layers use, such as RoPE's angles. It lasts as long as the pass."""
        if key not in self._shared:
            self._shared[key] = make()
        return cast(Shared, self._shared[key])


def with_frees(ops: Sequence[Op]) -> Iterator[tuple[Op, list[Op]]]:
    """Each op, and the results that nothing after it reads."""
    last_readers = {each: op for op in ops for each in (op, *op.inputs)}
    for op in ops:
        yield op, [each for each in dict.fromkeys((*op.inputs, op)) if last_readers[each] is op]


def check_head_size(head_size: int) -> None:
    if head_size > MAX_HEAD_SIZE:
        raise ModelLoadError(
            f"the model's heads have {head_size:,} elements; "
            f"the CUDA kernels take at most {MAX_HEAD_SIZE}."
        )
