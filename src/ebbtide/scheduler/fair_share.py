"""Keeps one caller's choices and prompts from taking every slot while other callers wait.

A group's first sequences are queued like any others. The rest are surplus: they run in slots that
nobody else wants, and give them up to a newcomer. When a regular one ends, a surplus one takes its
place, so no group ever has less than its share.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from ebbtide.scheduler.sequence import Sequence

_USUAL_CHOICES = 8


@dataclass(slots=True)
class _Group:
    num_regular: int = 0
    surplus: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)  # oldest first


class FairShare:
    def __init__(self, num_slots: int) -> None:
        self.share = max(num_slots // 4, min(_USUAL_CHOICES, num_slots // 2), 1)
        self._groups: dict[int, _Group] = {}

    def join(self, sequence: Sequence) -> None:
        """For a new sequence, before it is queued or run."""
        if (key := _group_of(sequence)) is None:
            return
        group = self._groups.setdefault(key, _Group())
        if group.num_regular < self.share:
            group.num_regular += 1
        else:
            group.surplus[sequence] = None
            sequence.set_rank(sequence.priority, is_surplus=True)

    def leave(self, sequence: Sequence) -> Sequence | None:
        """Returns a surplus sequence that is to become a regular one."""
        if (key := _group_of(sequence)) is None:
            return None
        group = self._groups[key]
        if sequence.is_surplus:
            del group.surplus[sequence]
        elif group.surplus:
            return group.surplus.popitem(last=False)[0]
        else:
            group.num_regular -= 1
            if not group.num_regular:
                del self._groups[key]
        return None


def _group_of(sequence: Sequence) -> int | None:
    """The beams of a search wait for each other in every round, so each search is a group."""
    source = sequence.request.source
    return source.group if source.beam is None or source.group is None else source.request_id
