"""Builds the tokenizer that a GGUF file describes, so that it gives the same ids as llama.cpp."""

import logging
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from ebbtide.chat.formatter import MAX_TEMPLATE_BYTES
from ebbtide.tokenizer import encoders
from ebbtide.tokenizer.files import NO_LENGTH_LIMIT, TokenizerFiles, add_ends
from ebbtide.tokenizer.gguf_splits import SPLITTINGS, Splitting
from ebbtide.tokenizer.sentencepiece import SPACE, merges_by_score, space_restorers
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.gguf.tokens import (
    TOKENS,
    TokenKind,
    end_token_ids,
    named_token_id,
    token_kinds,
)

logger = logging.getLogger(__name__)

_TEMPLATE = "tokenizer.chat_template"
_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_MATCHED_WHOLE = frozenset((TokenKind.UNKNOWN, TokenKind.CONTROL, TokenKind.USER_DEFINED))
_ADVICE = "Name the source model's tokenizer with --tokenizer."


def read_gguf_tokenizer(model: GgufModel) -> TokenizerFiles:
    fields = model.fields()
    style = fields.get("tokenizer.ggml.model")
    if style in ("bert", "t5"):
        return _encoder_tokenizer(model, is_wordpiece=style == "bert")
    if style not in ("gpt2", "llama", "gemma4"):
        raise fields.error(f"its tokenizer is {shown(style)}, which is not supported. {_ADVICE}")
    tokens, kinds = model.array(TOKENS, of_strings=True).strings(), token_kinds(model)
    for token_id in end_token_ids(model):
        kinds[token_id] = TokenKind.CONTROL
    # Unused tokens pad the vocabulary. Left out, they are never drawn.
    unused = int(TokenKind.UNUSED)
    vocab = {token: at for at, token in enumerate(tokens) if token and kinds[at] != unused}
    ids = {name: named_token_id(model, name) for name in _NAMES}
    named = {_NAMES[name]: tokens[at] for name, at in ids.items() if at is not None}

    if style == "gpt2":
        splitting = _splitting(model)
        backend, adds_bos = _byte_level(model, vocab, splitting), splitting.adds_bos
    else:
        is_scored = style == "llama"
        merges = _scored_merges(model, vocab) if is_scored else _listed_merges(model, vocab)
        backend, adds_bos = _sentencepiece(model, vocab, merges, named.get("unk_token")), True
    whole = [at for at, kind in enumerate(kinds) if kind in _MATCHED_WHOLE and tokens[at]]
    backend.add_tokens([_added_token(model, tokens[at], kinds[at]) for at in whole])

    usual = {"bos": adds_bos, "eos": False}
    asked = [end for end in usual if fields.boolean(f"tokenizer.ggml.add_{end}_token", usual[end])]
    if style == "gemma4" and "bos" not in asked:  # its first files said no, by mistake
        asked.insert(0, "bos")
    add_ends(backend, {end: ids[end] for end in asked})
    if model.architecture() in ("bert", "modern-bert"):  # RoBERTa's or ModernBERT's
        _add_separators(model, backend, doubled=model.architecture() == "bert")
        if model.architecture() == "modern-bert":
            backend.normalizer = normalizers.NFC()
    return TokenizerFiles(backend, named, _templates(model), NO_LENGTH_LIMIT)


def _encoder_tokenizer(model: GgufModel, is_wordpiece: bool) -> TokenizerFiles:
    tokens, kinds = model.array(TOKENS, of_strings=True).strings(), token_kinds(model)
    unknown = named_token_id(model, "unknown")
    if unknown is None:
        raise model.fields().error(f"it names no token for unknown words. {_ADVICE}")
    if is_wordpiece:
        backend = _wordpiece(model, tokens, kinds, unknown)
    else:
        backend = _unigram(model, tokens, unknown)
    whole = [at for at, kind in enumerate(kinds) if kind in _MATCHED_WHOLE and tokens[at]]
    texts = [str(backend.id_to_token(at)) for at in whole]
    backend.add_tokens(
        [_added_token(model, text, kinds[at]) for text, at in zip(texts, whole, strict=True)]
    )
    _add_separators(model, backend, doubled=not is_wordpiece)
    ids = {key: named_token_id(model, name) for name, key in _NAMES.items()}
    named = {key: str(backend.id_to_token(at)) for key, at in ids.items() if at is not None}
    return TokenizerFiles(backend, named, _templates(model), NO_LENGTH_LIMIT)


def _wordpiece(
    model: GgufModel, tokens: list[str], kinds: list[int], unknown: int
) -> tokenizers.Tokenizer:
    """The file marks a word's first piece, where WordPiece marks the others."""
    texts = [
        token if kind == TokenKind.CONTROL else token[1:] if token[:1] == SPACE else f"##{token}"
        for token, kind in zip(tokens, kinds, strict=True)
    ]
    vocab = {text: at for at, text in enumerate(texts)}
    backend = encoders.wordpiece_backend(vocab, texts[unknown], model.name)
    fields = model.fields()
    is_lower = fields.boolean("tokenizer.ggml.normalizer.lowercase", True)
    strips = fields.boolean("tokenizer.ggml.normalizer.strip_accents", is_lower)
    encoders.split_as_bert(backend, {"do_lower_case": is_lower, "strip_accents": strips})
    return backend


def _unigram(model: GgufModel, tokens: list[str], unknown: int) -> tokenizers.Tokenizer:
    scores = model.array("tokenizer.ggml.scores", of_strings=False, count=len(tokens)).numbers()
    charsmap = b""
    if (key := "tokenizer.ggml.precompiled_charsmap") in model.metadata:
        charsmap = model.array(key, of_strings=False).numbers().astype("u1").tobytes()
    pieces = list(zip(tokens, map(float, scores.tolist()), strict=True))
    backend = encoders.unigram_backend(pieces, unknown, charsmap, model.name)
    encoders.split_as_xlm_r(
        backend, model.fields().boolean("tokenizer.ggml.add_space_prefix", True)
    )
    return backend


def _add_separators(model: GgufModel, backend: tokenizers.Tokenizer, doubled: bool) -> None:
    def first_of(*names: str) -> int:
        for name in names:
            if (token_id := named_token_id(model, name)) is not None:
                return token_id
        raise model.fields().error(f"it names no {names[0]} token. {_ADVICE}")

    # The format spells the separator's key so.
    encoders.add_separators(backend, first_of("bos", "cls"), first_of("seperator", "eos"), doubled)


def _splitting(model: GgufModel) -> Splitting:
    name = model.metadata.get("tokenizer.ggml.pre")
    if not name:
        logger.warning(
            "%s does not say how to split text, so ids may be off. %s", model.name, _ADVICE
        )
        return SPLITTINGS["default"]
    if name not in SPLITTINGS:
        raise model.fields().error(f"pre-tokenizer {shown(name)} is not supported. {_ADVICE}")
    return SPLITTINGS[name]


def _listed_merges(model: GgufModel, vocab: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in model.array("tokenizer.ggml.merges", of_strings=True).strings():
        left, _, right = merge.partition(" ")
        if left + right in vocab:
            merges.append((left, right))
    return merges


def _bpe(
    model: GgufModel, vocab: dict[str, int], merges: list[tuple[str, str]], **options: Any
) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer(models.BPE(vocab, merges, **options))
    except Exception as error:  # the library raises nothing narrower
        raise ModelLoadError(
            f"{model.name} has merges that do not fit its tokens: {shown(str(error))}. {_ADVICE}"
        ) from None


def _byte_level(
    model: GgufModel, vocab: dict[str, int], splitting: Splitting
) -> tokenizers.Tokenizer:
    merges = _listed_merges(model, vocab)
    backend = _bpe(model, vocab, merges, ignore_merges=splitting.keeps_whole_words)
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(
    model: GgufModel, vocab: dict[str, int], merges: list[tuple[str, str]], unknown: str | None
) -> tokenizers.Tokenizer:
    unknown = unknown if unknown in vocab else None
    backend = _bpe(model, vocab, merges, unk_token=unknown, byte_fallback=True)
    spelling: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    reading = space_restorers()
    is_usual = model.metadata.get("tokenizer.ggml.model") == "llama"
    if model.fields().boolean("tokenizer.ggml.add_space_prefix", is_usual):
        spelling.append(normalizers.Prepend(SPACE))  # also after each special token
        reading.append(decoders.Strip(content=" ", left=1))
    backend.normalizer = normalizers.Sequence(spelling)
    backend.decoder = decoders.Sequence(reading)
    return backend


def _scored_merges(model: GgufModel, vocab: dict[str, int]) -> list[tuple[str, str]]:
    num_tokens = model.array(TOKENS, of_strings=True).count
    scores = model.array("tokenizer.ggml.scores", of_strings=False, count=num_tokens)
    return merges_by_score(vocab, scores.numbers())


def _added_token(model: GgufModel, text: str, kind: int) -> AddedToken:
    """The file lacks the flag by which Phi-3's markers take the spaces after them."""
    name = str(model.metadata.get("general.name")).lower().replace("-", "")
    strips = "phi3" in name and text not in ("<unk>", "<s>", "<|endoftext|>")
    return AddedToken(text, special=kind != TokenKind.USER_DEFINED, normalized=False, rstrip=strips)


def _templates(model: GgufModel) -> dict[str, str]:
    templates = {}
    for key, text in model.metadata.items():
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."):
            if not isinstance(text, str) or len(text) > MAX_TEMPLATE_BYTES:
                raise model.fields().error(
                    f"{shown(key)} must be a text of at most {MAX_TEMPLATE_BYTES:,} characters."
                )
            templates[key[len(_TEMPLATE) + 1 :] or "default"] = text
    return templates
