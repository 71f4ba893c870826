"""Writes scores in the three forms that replies have for them, each as a lazy list."""

from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import NamedTuple

from ebbtide.server.json_pieces import lazy_list
from ebbtide.server.openai import replies
from ebbtide.serving.output_processor import ScoreTable, TokenScore
from ebbtide.tokenizer.detokenizer import TokenPieces

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold
NUMBERS_PER_BATCH = 512
_SCORES_PER_BATCH = 128
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Echo(NamedTuple):
    """A prompt that a completion repeats. Only its last tokens have scores, if any has."""

    token_ids: Iterable[int]
    num_unscored: int
    scores: Iterable[TokenScore]  # can be read more than once
    offsets: Iterable[int]


NO_ECHO = Echo((), 0, (), ())


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB  # NaN too


def _best(score: TokenScore, count: int) -> Iterable[tuple[int, float]]:
    """Best first. A count of -1 is all."""
    return zip(score[3] if count < 0 else score[3][:count], score[4], strict=False)


def _batch_size(count: int) -> int:
    return 1 if count < 0 else max(_SCORES_PER_BATCH // (count + 1), 1)


class LogprobWriter:
    def __init__(self, pieces: TokenPieces, as_token_ids: bool, skip_special_tokens: bool) -> None:
        self._pieces = pieces
        self._name = "token_id:{}".format if as_token_ids else pieces.text_of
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
        logprobs = (_finite(score[1]) for score in chain(echo.scores, scores))
        tops = (self._top(score, count) for score in chain(echo.scores, scores))
        return replies.CompletionLogprobs(
            lazy_list(map(self._name, chain(echo.token_ids, token_ids)), NUMBERS_PER_BATCH),
            lazy_list(chain(repeat(None, echo.num_unscored), logprobs), NUMBERS_PER_BATCH),
            lazy_list(chain(repeat(None, echo.num_unscored), tops), _batch_size(count)),
            lazy_list(chain(echo.offsets, offsets), NUMBERS_PER_BATCH),
        )

    def for_chat(self, scores: ScoreTable, count: int) -> replies.ChatLogprobs:
        content = (self._of_chat(score, count) for score in scores)
        return replies.ChatLogprobs(lazy_list(content, _batch_size(count)))

    def for_prompt(self, scores: ScoreTable, count: int) -> replies.PromptLogprobs:
        ranked = (self._ranked(score, count) for score in scores)
        return lazy_list(chain([None], ranked), _batch_size(count))

    def _top(self, score: TokenScore, count: int) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, logprob in (*_best(score, count), score[:2]):
            # Parts of characters share a name, which keeps the best of their scores.
            top.setdefault(self._name(token_id), _finite(logprob))
        return top

    def _of_chat(self, score: TokenScore, count: int) -> replies.TokenLogprob:
        name, pieces = self._name, self._pieces.with_special
        top = [
            replies.TopLogprob(name(other_id), _finite(logprob), list(pieces[other_id]))
            for other_id, logprob in _best(score, count)
        ]
        added = list(self.output_bytes[score[0]])
        return replies.TokenLogprob(name(score[0]), _finite(score[1]), added, top)

    def _ranked(self, score: TokenScore, count: int) -> dict[int, replies.RankedLogprob]:
        """The prompt's own token comes first."""
        best = ((*each, rank) for rank, each in enumerate(_best(score, count), start=1))
        ranked: dict[int, replies.RankedLogprob] = {}
        for token_id, logprob, rank in (score[:3], *best):
            text = self._pieces.text_of(token_id)
            ranked.setdefault(token_id, replies.RankedLogprob(_finite(logprob), rank, text))
        return ranked


def num_characters(piece: bytes) -> int:
    """Of those that begin in it."""
    return len(piece.translate(None, _CONTINUATION_BYTES))


def text_offsets(pieces: Iterable[bytes], start: int) -> Iterator[int]:
    """Where each piece begins in the text that they make, in characters, and never below 0."""
    for piece in pieces:
        yield max(start, 0)
        start += num_characters(piece)
