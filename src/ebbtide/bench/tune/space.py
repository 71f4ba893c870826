"""The changes worth a run. None can change an answer, and none touches what the user has set."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

from ebbtide.bench.tune.trials import Changes

_SEQUENCES, _TOKENS = "max_num_seqs", "max_num_batched_tokens"
_RANGES = {_SEQUENCES: (2, 8192), _TOKENS: (32, 65_536)}
_GATHERED = 8  # tokens in a chunk, or steps to a decision
_FEWEST_THREADS_TO_SHARE = 4


@dataclass(frozen=True)
class Space:
    start: Mapping[str, Any]  # the starting settings, as they are in effect
    fixed: Collection[str]
    most_sequences: int  # that the workload has open at once
    most_tokens: int  # that it could put in one step
    streams: bool
    may_draft: bool
    preempts: bool

    def first_changes(self) -> list[Changes]:
        """Each alters one thing. Every setting gets a turn before any gets its second."""
        tokens = self._reach(_TOKENS, self.start[_TOKENS])
        sequences = self._reach(_SEQUENCES, self.start[_SEQUENCES])
        sizes = {
            _TOKENS: (tokens // 4, tokens * 4, tokens // 16),
            _SEQUENCES: (sequences * 2, sequences // 2, sequences // 8),
        }
        by_setting: list[list[Changes]] = [
            [{name: value} for value in values if self._is_new(name, value, self.start[name])]
            for name, values in sizes.items()
        ]
        by_setting += ([each] for each in self._switches())
        in_turns = chain.from_iterable(zip_longest(*by_setting))
        return [each for each in in_turns if each and self._is_allowed(each)]

    def neighbours(self, changes: Changes) -> list[Changes]:
        """The same changes, with a size that they alter doubled or halved."""
        return [
            {**changes, name: value}
            for name in _RANGES
            if name in changes
            for value in (changes[name] // 2, changes[name] * 2)
            if self._is_new(name, value, changes[name])
            and self._is_new(name, value, self.start[name])
        ]

    def _switches(self) -> Iterator[Changes]:
        start = self.start
        if self.streams:
            yield {"stream_interval": _GATHERED if start["stream_interval"] == 1 else 1}
        if self.may_draft:
            yield {"speculative_config": "off"}
        if self.preempts and start["preemption_mode"] != "swap":
            yield {"preemption_mode": "swap"}
        if start["num_scheduler_steps"] > 1:
            yield {"num_scheduler_steps": 1}
        elif "multi_step_stream_outputs" in self.fixed:
            yield {"num_scheduler_steps": _GATHERED}
        else:
            yield {"num_scheduler_steps": _GATHERED, "multi_step_stream_outputs": False}
        if (threads := start["num_threads"] or 0) >= _FEWEST_THREADS_TO_SHARE:
            yield {"num_threads": threads - 1}  # leaves a core to the HTTP process
            yield {"num_threads": threads // 2}

    def _reach(self, name: str, value: int) -> int:
        """A size beyond what the workload can fill acts like the power of two that holds that."""
        most = self.most_sequences if name == _SEQUENCES else self.most_tokens
        return min(value, 1 << (most - 1).bit_length())

    def _is_new(self, name: str, value: int, known: int) -> bool:
        least, most = _RANGES[name]
        return least <= value <= most and self._reach(name, value) != self._reach(name, known)

    def _is_allowed(self, changes: Changes) -> bool:
        if _TOKENS in changes and not self.start["enable_chunked_prefill"]:
            return False  # a step must then hold a whole context
        return not any(name in self.fixed for name in changes)
