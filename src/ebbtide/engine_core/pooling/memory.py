"""What a pooling model's passes take: the plan has a usual one, and a larger one borrows more."""

from collections.abc import Sequence

from ebbtide.memory.pages import Ledger, PagePool
from ebbtide.ops.encoder import EncoderRunner
from ebbtide.types.pooling import PoolingInfo, PoolingTask, is_by_token

_INPUT_BYTES = 64  # of a token: its id, type and position, and what they are worked out with
_RESULT_COPIES = 4  # the runner's, the finished rows, their bytes, and those in a message


class PassSizes:
    def __init__(
        self, runner: EncoderRunner, info: PoolingInfo, usual_tokens: int, max_inputs: int
    ) -> None:
        self.usual_tokens = usual_tokens
        self._runner = runner
        self._widths = info.widths
        self._max_inputs = max_inputs
        pooled = [task for task in info.tasks if not is_by_token(task)] or info.tasks
        self.planned = max(self._bytes(usual_tokens, pooled[0]), runner.loading_bytes)

    def beyond_plan(self, num_tokens: int, task: PoolingTask) -> int:
        return max(self._bytes(num_tokens, task) - self.planned, 0)

    def most_beyond_plan(self, context: int) -> int:
        num_tokens = max(context, self.usual_tokens)
        return max(self.beyond_plan(num_tokens, task) for task in self._widths)

    def _bytes(self, num_tokens: int, task: PoolingTask) -> int:
        """An earlier pass of the usual size may have left its scratch."""
        num_rows = num_tokens if is_by_token(task) else min(num_tokens, self._max_inputs)
        results = _RESULT_COPIES * 4 * num_rows * self._widths[task]
        scratch = self._runner.scratch_bytes(max(num_tokens, self.usual_tokens))
        return scratch + _INPUT_BYTES * num_tokens + results


class BorrowedMemory:
    """A `RequestMemory` with no cache: only what the pass under way has borrowed."""

    pools: Sequence[PagePool] = ()
    block_size = 0
    cached_blocks = 0
    outlives_process = False

    def __init__(self, ledger: Ledger, model_name: str) -> None:
        self._ledger = ledger
        self._account = f"{model_name}/pass"

    @property
    def live_bytes(self) -> int:
        return self._ledger.charges.get(self._account, 0)

    def borrow(self, num_bytes: int) -> bool:
        return not num_bytes or self._ledger.charge(self._account, num_bytes)

    def give_back(self) -> None:
        self._ledger.refund(self._account)

    def set_share(self, num_bytes: int | None) -> None:
        """A pass gives everything back when it ends, and so keeps no model from its share."""

    def drop_cached(self) -> None:
        """It has none."""

    def flush(self, seconds: float) -> bool:
        return True

    def sleep(self) -> None:
        """No pass is under way by then."""

    def wake(self) -> bool:
        return True
