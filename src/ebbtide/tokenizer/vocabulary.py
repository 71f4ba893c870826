"""Works out the bytes that each of a tokenizer's ids adds to a text."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from ebbtide.request import Vocabulary
from ebbtide.types.arrays import Int32Array

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# How byte-level BPE writes each byte: as itself if it is visible, else from U+0100 on.
_INVISIBLE = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
_ALPHABET = [chr(0x100 + _INVISIBLE.index(b) if b in _INVISIBLE else b) for b in range(256)]
_OUTSIDE_ALPHABET = re.compile(f"[^{re.escape(''.join(_ALPHABET))}]")


def read_vocabulary(backend: tokenizers.Tokenizer) -> Vocabulary:
    """Each token as it reads in the middle of a text, so a leading space is kept."""
    added = backend.get_added_tokens_decoder()
    tokens = _tokens_by_id(backend, added)
    steps = decoder_steps(backend)
    if [step["type"] for step in steps] == ["ByteLevel"]:
        # An added token is matched against the raw text, so it stands for its own spelling.
        literal = {
            token_id
            for token_id, token in added.items()
            if backend.model.token_to_id(token.content) is None
        }
        data, offsets = _byte_level_table(tokens, literal)
    else:
        pieces = _sentencepiece_pieces(tokens, steps) or _decoded_pieces(tokens, backend)
        data, offsets = b"".join(pieces), _offsets(pieces)
    special = np.zeros(len(tokens), np.bool_)
    special[[token_id for token_id, token in added.items() if token.special]] = True
    return Vocabulary(data, offsets, special, np.fromiter(map(bool, tokens), np.bool_))


def blank_vocabulary(size: int) -> Vocabulary:
    """For a model without a tokenizer: any id may be drawn, and none has text."""
    return Vocabulary(
        b"", np.zeros(size + 1, np.int32), np.zeros(size, np.bool_), np.ones(size, np.bool_)
    )


def decoder_steps(backend: tokenizers.Tokenizer) -> list[dict[str, Any]]:
    """The decoder as tokenizer.json describes it, a sequence laid flat."""
    if backend.decoder is None:
        return []
    decoder = json.loads(backend.decoder.__getstate__())
    return list(decoder["decoders"]) if decoder["type"] == "Sequence" else [decoder]


def _tokens_by_id(backend: tokenizers.Tokenizer, added: dict[int, Any]) -> list[str]:
    """Ids that the tokenizer skips get an empty string."""
    size = max(backend.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
    tokens = list(map(backend.id_to_token, range(size)))
    if None in tokens:  # with gaps among the ids, the count of tokens is not the last id
        last_id = max(backend.get_vocab().values())
        tokens += map(backend.id_to_token, range(size, last_id + 1))
    return [token or "" for token in tokens]


def _offsets(pieces: Sequence[str | bytes]) -> Int32Array:
    offsets = np.zeros(len(pieces) + 1, np.int32)
    np.cumsum(np.fromiter(map(len, pieces), np.int32), out=offsets[1:])
    return offsets


def _byte_level_table(tokens: list[str], literal: set[int]) -> tuple[bytes, Int32Array]:
    """Translates all tokens in one pass over their joined characters: start-up waits on it."""
    # A token with any character from outside the alphabet is plain text too.
    outside = [found.start() for found in _OUTSIDE_ALPHABET.finditer("".join(tokens))]
    owners = np.searchsorted(_offsets(tokens), outside, side="right") - 1
    spelled = tokens.copy()
    for token_id in literal.union(owners.tolist()):
        spelled[token_id] = "".join(_ALPHABET[byte] for byte in tokens[token_id].encode())
    byte_of = np.zeros(ord(max(_ALPHABET)) + 1, np.uint8)
    byte_of[list(map(ord, _ALPHABET))] = np.arange(256)
    characters = np.frombuffer("".join(spelled).encode("utf-32-le"), np.uint32)
    return byte_of[characters].tobytes(), _offsets(spelled)


def _sentencepiece_pieces(tokens: list[str], steps: list[dict[str, Any]]) -> list[bytes] | None:
    """None if the decoder does more than restore spaces and fallback bytes."""
    kinds = [step["type"] for step in steps]
    if not steps:
        return None
    for index, step in enumerate(steps):
        if step["type"] == "Metaspace":
            tokens = [token.replace(step["replacement"], " ") for token in tokens]
        elif step["type"] == "Replace" and "String" in step["pattern"]:
            tokens = [token.replace(step["pattern"]["String"], step["content"]) for token in tokens]
        elif step["type"] == "Strip" and "Fuse" in kinds[:index]:
            continue  # once the tokens are fused it touches only the ends of the whole text
        elif step["type"] not in ("ByteFallback", "Fuse"):
            return None
    pieces = [token.encode() for token in tokens]
    if "ByteFallback" in kinds:
        for token_id, match in enumerate(map(_BYTE_TOKEN.fullmatch, tokens)):
            if match:
                pieces[token_id] = bytes.fromhex(match[1])
    return pieces


def _decoded_pieces(tokens: list[str], backend: tokenizers.Tokenizer) -> list[bytes]:
    """For any other decoder: what the token adds when it is decoded after a letter."""
    decode = " ".join if backend.decoder is None else backend.decoder.decode
    lead = len(decode(["a"]))
    return [decode(["a", token])[lead:].encode() if token else b"" for token in tokens]
