"""Decides whether a token ends its sequence: end tokens, stop strings and the length limit."""

from typing import NamedTuple

from ebbtide.request import EngineRequest, FinishReason, Vocabulary
from ebbtide.types.errors import InvalidRequestError


class Ending(NamedTuple):
    """The fields of `Finished` that say why."""

    reason: FinishReason
    stop_reason: str | int | None = None
    trim_bytes: int = 0


LENGTH = Ending("length")


class StopRules:
    """Keeps nothing of a sequence. Each carries its own `tail`: the last bytes of its text, as many
    as could begin a stop string, so a token costs the same however long the output is.
    """

    def __init__(self) -> None:
        self.vocabulary: Vocabulary | None = None

    def encode_strings(self, request: EngineRequest) -> tuple[bytes, ...]:
        strings = request.params.stop_strings
        if not strings:
            return ()
        if self.vocabulary is None:
            raise InvalidRequestError(
                "stop strings need a tokenizer, and this model has none. Use stop_token_ids.",
                "stop",
            )
        return tuple(string.encode() for string in strings)

    def check(
        self,
        request: EngineRequest,
        strings: tuple[bytes, ...],
        tail: bytes,
        token: int,
        num_output: int,
    ) -> tuple[Ending | None, bytes]:
        """Returns how output token number `num_output` (from 1) ends the text, and the new tail."""
        params = request.params
        may_stop = num_output > params.min_tokens
        is_eos = token in request.eos_token_ids
        is_end = is_eos or token in (params.stop_token_ids or ())
        # Before `min_tokens`, an end token is drawn only where a grammar allows nothing else.
        if is_end and (may_stop or request.grammar is not None):
            trim = 0 if params.include_stop_str_in_output else len(self._bytes(request, token))
            return Ending("stop", None if is_eos else token, trim), b""
        if strings:
            window = tail + self._bytes(request, token)
            if may_stop and (match := _first_match(strings, window, len(tail))):
                string, end = match
                kept = end if params.include_stop_str_in_output else end - len(string)
                return Ending("stop", string.decode(), len(window) - kept), b""
            tail = window[-max(map(len, strings)) :]
        return (LENGTH if num_output == params.max_tokens else None), tail

    def _bytes(self, request: EngineRequest, token: int) -> bytes:
        vocabulary = self.vocabulary
        if vocabulary is None or token >= len(vocabulary.special):
            return b""
        if request.params.skip_special_tokens and vocabulary.special[token]:
            return b""
        return vocabulary.bytes_of(token)


def _first_match(strings: tuple[bytes, ...], window: bytes, seen: int) -> tuple[bytes, int] | None:
    """The string that is complete soonest after `seen` bytes, and its end. Ties go to the first."""
    best = None
    for string in strings:
        start = window.find(string, max(0, seen - len(string) + 1))
        if start >= 0 and (best is None or start + len(string) < best[1]):
            best = (string, start + len(string))
    return best
