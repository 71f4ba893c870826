"""Writes scores in the three forms that replies have for them, each as a lazy list."""

from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import NamedTuple

from ebbtide.logprobs import Logprob, PositionLogprobs
from ebbtide.server.http.json_pieces import lazy_list
from ebbtide.server.openai import replies
from ebbtide.serving.output_processor import ScoreTable
from ebbtide.tokenizer.detokenizer import TokenPieces

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold
NUMBERS_PER_BATCH = 512
_SCORES_PER_BATCH = 128
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Echo(NamedTuple):
    """A prompt that a completion repeats. Only its last tokens have scores, if any has."""

    token_ids: Iterable[int]  # can be read more than once
    num_unscored: int
    scores: ScoreTable | None
    offsets: Iterable[int]


NO_ECHO = Echo((), 0, None, ())


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB  # NaN too


def _best(position: PositionLogprobs, count: int) -> list[tuple[int, Logprob]]:
    """Best first. A count of -1 is all."""
    ranked = sorted(position.items(), key=lambda item: item[1].rank or 0)
    return ranked if count < 0 else ranked[:count]


def _listed(position: PositionLogprobs, count: int) -> dict[int, Logprob]:
    """The best `count`, and the token that stands at the position."""
    listed = dict(_best(position, count))
    listed.setdefault(*next(iter(position.items())))
    return listed


def _batch_size(count: int) -> int:
    return 1 if count < 0 else max(_SCORES_PER_BATCH // (count + 1), 1)


class LogprobWriter:
    def __init__(self, pieces: TokenPieces, as_token_ids: bool, skip_special_tokens: bool) -> None:
        self._pieces = pieces
        self._as_token_ids = as_token_ids
        # What each generated token adds to the text.
        self.output_bytes = pieces.without_special if skip_special_tokens else pieces.with_special

    def for_completion(
        self,
        echo: Echo,
        token_ids: Iterable[int],
        scores: ScoreTable,
        count: int,
        offsets: Iterable[int],
    ) -> replies.CompletionLogprobs:
        tables = [scores] if echo.scores is None else [echo.scores, scores]
        logprobs = (_finite(logprob) for table in tables for logprob in table.logprobs())
        tops = (self._top(position, count) for table in tables for position in table.positions())
        return replies.CompletionLogprobs(
            lazy_list(map(self._name, chain(echo.token_ids, token_ids)), NUMBERS_PER_BATCH),
            lazy_list(chain(repeat(None, echo.num_unscored), logprobs), NUMBERS_PER_BATCH),
            lazy_list(chain(repeat(None, echo.num_unscored), tops), _batch_size(count)),
            lazy_list(chain(echo.offsets, offsets), NUMBERS_PER_BATCH),
        )

    def for_chat(self, scores: ScoreTable, count: int) -> replies.ChatLogprobs:
        content = (self._of_chat(position, count) for position in scores.positions())
        return replies.ChatLogprobs(lazy_list(content, _batch_size(count)))

    def for_prompt(self, scores: ScoreTable, count: int) -> replies.PromptLogprobs:
        ranked = (self._ranked(position, count) for position in scores.positions())
        return lazy_list(chain([None], ranked), _batch_size(count))

    def _top(self, position: PositionLogprobs, count: int) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, score in _listed(position, count).items():
            # Parts of characters share a name, which keeps the best of their scores.
            top.setdefault(self._name(token_id), _finite(score.logprob))
        return top

    def _of_chat(self, position: PositionLogprobs, count: int) -> replies.TokenLogprob:
        top = [
            replies.TopLogprob(
                self._name(other_id), _finite(score.logprob), list(self._pieces.bytes_of(other_id))
            )
            for other_id, score in _best(position, count)
        ]
        token_id, score = next(iter(position.items()))
        added = list(self.output_bytes[token_id])
        return replies.TokenLogprob(self._name(token_id), _finite(score.logprob), added, top)

    def _ranked(self, position: PositionLogprobs, count: int) -> dict[int, replies.RankedLogprob]:
        listed = _listed(position, count)
        # In the position's own order, which has the prompt's token first.
        return {
            token_id: replies.RankedLogprob(
                _finite(score.logprob), score.rank, self._pieces.text_of(token_id)
            )
            for token_id, score in position.items()
            if token_id in listed
        }

    def _name(self, token_id: int) -> str:
        return f"token_id:{token_id}" if self._as_token_ids else self._pieces.text_of(token_id)


def num_characters(piece: bytes) -> int:
    """Of those that begin in it."""
    return len(piece.translate(None, _CONTINUATION_BYTES))


def text_offsets(pieces: Iterable[bytes], start: int) -> Iterator[int]:
    """Where each piece begins in the text that they make, in characters, and never below 0."""
    for piece in pieces:
        yield max(start, 0)
        start += num_characters(piece)
