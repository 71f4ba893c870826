"""The tokenizers that encoders have: BERT's WordPiece, XLM-R's unigram, and their separators."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from ebbtide.tokenizer.sentencepiece import SPACE, parse_sentencepiece, precompiled
from ebbtide.types.errors import ModelLoadError

BERT_TOKENS = {
    f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")
}
ROBERTA_TOKENS = {
    **dict.fromkeys(("bos_token", "cls_token"), "<s>"),
    **dict.fromkeys(("eos_token", "sep_token"), "</s>"),
    **{f"{name}_token": f"<{name}>" for name in ("unk", "pad", "mask")},
}
_XLM_R_FIRST = ("<s>", "<pad>", "</s>", "<unk>")  # in place of SentencePiece's first three


def wordpiece_backend(vocab: dict[str, int], unknown: str, origin: object) -> tokenizers.Tokenizer:
    if unknown not in vocab:
        raise ModelLoadError(f"{origin} lacks the token for unknown words, {unknown[:80]!r}.")
    backend = tokenizers.Tokenizer(models.WordPiece(vocab, unk_token=unknown))
    backend.decoder = decoders.WordPiece()
    return backend


def split_as_bert(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """What tokenizer_config.json leaves out stays as the backend has it."""
    own = backend.normalizer
    if not isinstance(own, normalizers.BertNormalizer):
        own = normalizers.BertNormalizer()
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", own.handle_chinese_chars),
        strip_accents=config.get("strip_accents", own.strip_accents),
        lowercase=config.get("do_lower_case", own.lowercase),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()


def unigram_backend(
    pieces: Sequence[tuple[str, float]], unknown_id: int, charsmap: bytes, origin: object
) -> tokenizers.Tokenizer:
    if not 0 <= unknown_id < len(pieces):
        raise ModelLoadError(f"{origin} lacks the token for unknown words.")
    backend = tokenizers.Tokenizer(models.Unigram(list(pieces), unknown_id))
    if charsmap:
        backend.normalizer = precompiled(charsmap, origin)
    return backend


def read_xlm_r(path: Path) -> tokenizers.Tokenizer:
    proto = parse_sentencepiece(path, "UNIGRAM")
    pieces = [(text, 0.0) for text in _XLM_R_FIRST]
    pieces += [(each.piece, each.score) for each in proto.pieces[3:]]
    pieces.append(("<mask>", 0.0))
    if not all(text and isinstance(text, str) for text, _ in pieces):
        raise ModelLoadError(f"{path} is damaged: its pieces must be texts.")
    charsmap = proto.normalizer_spec.precompiled_charsmap
    return unigram_backend(pieces, _XLM_R_FIRST.index("<unk>"), charsmap, path)


def split_as_xlm_r(backend: tokenizers.Tokenizer, adds_space: bool) -> None:
    scheme = "always" if adds_space else "never"
    spaces = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), spaces])
    backend.decoder = decoders.Metaspace(SPACE, prepend_scheme=scheme)


def add_separators(
    backend: tokenizers.Tokenizer, first: int, separator: int, doubled: bool
) -> None:
    """RoBERTa parts a pair with the separator doubled, and BERT with one and a token type."""
    backend.post_processor = processors.TemplateProcessing(
        single="first $A sep",
        pair="first $A sep sep $B sep" if doubled else "first $A sep $B:1 sep:1",
        special_tokens=[("first", first), ("sep", separator)],
    )


def lower_case(backend: tokenizers.Tokenizer) -> None:
    own = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
