"""SentencePiece's BPE as a backend of the tokenizers library, and its `tokenizer.model` file."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import ArrayLike
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.stored import StoredFile

MAX_SENTENCEPIECE_BYTES = 2**25
# Finding a token's merges takes time with the square of its length.
MAX_MERGED_CHARACTERS = 256
SPACE = "\u2581"
_ADVICE = "Name a tokenizer that has a tokenizer.json with --tokenizer."


def merges_by_score(vocab: Mapping[str, int], scores: ArrayLike) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best token, and the leftmost among equals.

    Equals are runs of one character. There the leftmost pair is the one with the longest left part.
    """
    merges, made, cuts = [], [], []
    for token, token_id in vocab.items():
        for cut in range(1, len(token) if len(token) <= MAX_MERGED_CHARACTERS else 0):
            if (left := token[:cut]) in vocab and (right := token[cut:]) in vocab:
                merges.append((left, right))
                made.append(token_id)
                cuts.append(-cut)
    merge_scores = np.asarray(scores, np.float64)[np.array(made, np.intp)]
    order = np.lexsort((np.array(cuts), -merge_scores))
    return [merges[index] for index in order.tolist()]


def space_restorers() -> list[decoders.Decoder]:
    return [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]


def read_sentencepiece(
    path: Path, config: Mapping[str, Any], follows_class: bool
) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Also returns what the file implies for the keys of `config`, the tokenizer's.

    With `follows_class`, one of transformers' classes will replace the splitting of text.
    """
    proto = parse_sentencepiece(path, "BPE")
    pieces, training = proto.pieces, proto.trainer_spec
    _rename(pieces, config["added_tokens_decoder"])
    vocab = {each.piece: at for at, each in enumerate(pieces)}
    # protobuf hands over bytes where a text is not UTF-8.
    if len(vocab) < len(pieces) or not all(text and isinstance(text, str) for text in vocab):
        raise ModelLoadError(f"{path} is damaged: its pieces must be texts that all differ.")

    def of_types(*types: int) -> dict[str, int]:
        return {each.piece: at for at, each in enumerate(pieces) if each.type in types}

    kinds = proto.SentencePiece
    merged, user_defined = of_types(kinds.NORMAL), of_types(kinds.USER_DEFINED)
    added = [AddedToken(text, special=True) for text in of_types(kinds.UNKNOWN, kinds.CONTROL)]
    whole = [] if follows_class else list(user_defined)
    if follows_class:
        added += [AddedToken(text, normalized=False) for text in user_defined]
        merged |= user_defined  # such as Gemma's runs of spaces, which no raw text spells so
    model = models.BPE(
        vocab,
        merges_by_score(merged, [each.score for each in pieces]),
        unk_token=next(iter(of_types(kinds.UNKNOWN)), None),
        fuse_unk=True,
        byte_fallback=training.byte_fallback,
        ignore_merges=bool(whole),
    )
    backend = tokenizers.Tokenizer(model)
    _set_splitting(backend, proto.normalizer_spec, whole, bool(config.get("legacy", True)), path)
    backend.add_tokens(added)
    ids = {"bos_token": training.bos_id, "eos_token": training.eos_id, "unk_token": training.unk_id}
    implied = {name: pieces[at].piece for name, at in ids.items() if 0 <= at < len(pieces)}
    implied["add_bos_token"] = "bos_token" in implied
    implied["add_prefix_space"] = proto.normalizer_spec.add_dummy_prefix
    return backend, implied


def _rename(pieces: Any, declared: Mapping[Any, Mapping[str, Any]]) -> None:
    """Fine-tunes give spare pieces a text of their own, such as <|im_start|>."""
    texts = {int(at): each["content"] for at, each in declared.items()}
    kept = {each.piece for at, each in enumerate(pieces) if at not in texts}
    for at, text in texts.items():
        if 0 <= at < len(pieces) and text not in kept:
            pieces[at].piece = text


def parse_sentencepiece(path: Path, model_type: str) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    StoredFile.at(path)  # refuses a pipe, which reading would wait on, and a Git LFS pointer
    if path.stat().st_size > MAX_SENTENCEPIECE_BYTES:
        raise ModelLoadError(f"{path} has over {MAX_SENTENCEPIECE_BYTES:,} bytes. {_ADVICE}")
    try:
        proto = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        proto = ModelProto()
    # The normaliser comes after the pieces, so a file that was cut short lacks it.
    if not (proto.pieces and proto.HasField("normalizer_spec")):
        raise ModelLoadError(f"{path} is not a whole SentencePiece model. {_ADVICE}")
    training = proto.trainer_spec
    if (kind := training.ModelType.Name(training.model_type)) != model_type:
        raise ModelLoadError(
            f"{path} is of the type {kind}, and only {model_type} is read. {_ADVICE}"
        )
    if training.treat_whitespace_as_suffix:
        raise ModelLoadError(f"{path} has treat_whitespace_as_suffix set. {_ADVICE}")
    return proto


def _set_splitting(
    backend: tokenizers.Tokenizer, spec: Any, whole: list[str], is_legacy: bool, path: Path
) -> None:
    """`whole` are pieces that nothing merges with.

    With `is_legacy`, each text between special tokens gets a space before it, as if it stood alone.
    Otherwise only the first does, and not if it has one.
    """
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(precompiled(spec.precompiled_charsmap, path))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    steps.append(normalizers.Replace(" ", SPACE))
    splits: list[pre_tokenizers.PreTokenizer] = []
    reading = space_restorers()
    if spec.add_dummy_prefix:
        if is_legacy:  # Metaspace adds no space before another
            steps.append(normalizers.Replace(Regex(rf"\A{SPACE}"), 2 * SPACE))
        scheme = "always" if is_legacy else "first"
        splits.append(pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False))
        reading.append(decoders.Strip(content=" ", left=1))
    if whole:
        longest_first = sorted(whole, key=len, reverse=True)
        pattern = Regex("|".join(map(re.escape, longest_first)))
        splits.append(pre_tokenizers.Split(pattern, "isolated"))
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
    backend.decoder = decoders.Sequence(reading)


def precompiled(charsmap: bytes, origin: object) -> normalizers.Normalizer:
    if _stays_in_bounds(charsmap):
        with contextlib.suppress(Exception):  # the library raises nothing narrower
            return normalizers.Precompiled(charsmap)
    raise ModelLoadError(f"{origin} has a damaged normaliser.")


def _stays_in_bounds(table: bytes) -> bool:
    """The library checks no index of this table, and would panic on the text that meets a bad one.

    It is a size, a double-array trie of that many bytes in blocks of 256 words, and replacements.
    """
    size = int.from_bytes(table[:4], "little")
    if not 0 < size <= len(table) - 4 or size % 1024:
        return False
    units = np.frombuffer(table, "<u4", size // 4, offset=4)
    is_node = units >> 31 == 0  # the others hold where a replacement starts
    places = np.flatnonzero(is_node)
    nodes = units[places]
    children = places ^ (nodes >> 10 << ((nodes & 512) >> 6))
    if not is_node[0] or children.max() >= len(units):
        return False
    starts = units[children[nodes & 256 != 0]] & 0x7FFFFFFF
    texts = np.frombuffer(table, np.uint8, offset=4 + size)
    # None may start in the middle of a character.
    return bool((starts < len(texts)).all() and (texts[starts] >> 6 != 2).all())
