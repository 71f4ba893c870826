"""SentencePiece's BPE as a backend of the tokenizers library, and its `tokenizer.model` file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import ArrayLike
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from ebbtide.types.checks import shown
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


def read_sentencepiece(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Also returns what the file implies for the keys of tokenizer_config.json."""
    proto = _parse(path)
    pieces, training = proto.pieces, proto.trainer_spec
    vocab = {each.piece: at for at, each in enumerate(pieces)}
    # protobuf hands over bytes where a text is not UTF-8.
    if len(vocab) < len(pieces) or not all(text and isinstance(text, str) for text in vocab):
        raise ModelLoadError(f"{path} is damaged: its pieces must be texts that all differ.")
    ordinary = {each.piece: at for at, each in enumerate(pieces) if each.type == each.NORMAL}
    merges = merges_by_score(ordinary, [each.score for each in pieces])
    unknown = next((each.piece for each in pieces if each.type == each.UNKNOWN), None)
    model = models.BPE(
        vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=training.byte_fallback
    )
    backend = tokenizers.Tokenizer(model)
    _set_spacing(backend, proto.normalizer_spec, path)
    backend.add_tokens(
        [
            AddedToken(each.piece, special=each.type != each.USER_DEFINED, normalized=False)
            for each in pieces
            if each.type in (each.UNKNOWN, each.CONTROL, each.USER_DEFINED)
        ]
    )
    ids = {"bos_token": training.bos_id, "eos_token": training.eos_id, "unk_token": training.unk_id}
    implied = {name: pieces[at].piece for name, at in ids.items() if 0 <= at < len(pieces)}
    implied["add_bos_token"] = "bos_token" in implied
    implied["add_prefix_space"] = proto.normalizer_spec.add_dummy_prefix
    return backend, implied


def _parse(path: Path) -> Any:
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
    if training.model_type != training.BPE:
        kind = training.ModelType.Name(training.model_type)
        raise ModelLoadError(f"{path} is of the type {kind}, and only BPE is read. {_ADVICE}")
    if training.treat_whitespace_as_suffix:
        raise ModelLoadError(f"{path} has treat_whitespace_as_suffix set. {_ADVICE}")
    return proto


def _set_spacing(backend: tokenizers.Tokenizer, spec: Any, path: Path) -> None:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        try:
            steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
        except Exception:  # the library raises nothing narrower
            raise ModelLoadError(f"{path} has a damaged normaliser, {shown(spec.name)}.") from None
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    steps.append(normalizers.Replace(" ", SPACE))
    reading = space_restorers()
    if spec.add_dummy_prefix:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        reading.append(decoders.Strip(content=" ", left=1))
    backend.normalizer = normalizers.Sequence(steps)
    backend.decoder = decoders.Sequence(reading)
