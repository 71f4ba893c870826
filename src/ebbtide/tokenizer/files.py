"""Reads a folder's tokenizer files into a backend that gives the same ids as transformers 5."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, processors

from ebbtide.chat.formatter import MAX_TEMPLATE_BYTES
from ebbtide.io.user_text import read_user_text
from ebbtide.tokenizer import encoders
from ebbtide.tokenizer.classes import (
    BYTE_LEVEL_CLASSES,
    WORDPIECE_CLASSES,
    XLM_R_CLASS,
    class_name,
    default_tokens,
    follow_class,
    is_followed,
)
from ebbtide.tokenizer.sentencepiece import read_sentencepiece
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError, SettingsError
from ebbtide.weights import layout
from ebbtide.weights.json_files import is_whole_number, read_json_object, read_optional_object
from ebbtide.weights.sentence_modules import transformer_config
from ebbtide.weights.stored import StoredFile

MAX_MERGES_BYTES = 2**25
MAX_TOKENS = 2**21  # in vocab.json
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
NO_LENGTH_LIMIT = int(1e30)  # as transformers writes it


@dataclass(frozen=True)
class TokenizerFiles:
    backend: tokenizers.Tokenizer
    named_tokens: dict[str, str]  # "eos_token": "</s>", ...
    templates: dict[str, str]  # by name; "default" is the usual one
    model_max_length: int
    response_template: object = None  # unchecked


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    config = read_optional_object(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # the older layout
        config |= read_optional_object(folder / "special_tokens_map.json")
    has_backend = (folder / layout.TOKENIZER).exists()
    try:
        name = class_name(config, read_optional_object(folder / layout.CONFIG))
        if has_backend:
            backend = _read_backend(folder / layout.TOKENIZER)
        else:
            if config.get("added_tokens_decoder") is None:
                config["added_tokens_decoder"] = _read_added_tokens(folder, config)
            backend, implied = _build_backend(folder, name, config)
            config = implied | {key: each for key, each in config.items() if each is not None}
        config = follow_class(backend, name, config)
        named_tokens = _add_tokens(backend, config)
        if not has_backend:  # as in transformers, tokenizer.json's post-processor comes first
            _add_post_processor(backend, name, config, named_tokens)
        if transformer_config(folder).boolean("do_lower_case", False):
            encoders.lower_case(backend)
        backend.encode_special_tokens = bool(config.get("split_special_tokens"))
    except ModelLoadError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelLoadError(
            f"The tokenizer's config in {folder} has a malformed entry: {shown(error)}."
        ) from None
    stated = config.get("model_max_length", 0)
    model_max_length = int(stated) if is_whole_number(stated) and stated > 0 else NO_LENGTH_LIMIT
    templates, declared = _read_templates(folder, config), config.get("response_template")
    return TokenizerFiles(backend, named_tokens, templates, model_max_length, declared)


def _add_post_processor(
    backend: tokenizers.Tokenizer, name: str, config: Mapping[str, Any], named: Mapping[str, str]
) -> None:
    ids = {key.removesuffix("_token"): backend.token_to_id(text) for key, text in named.items()}
    if "cls_token" in default_tokens(name):
        doubled = default_tokens(name) != encoders.BERT_TOKENS
        first, separator = ids["cls"], ids["sep"]
        assert first is not None  # named tokens have been added
        assert separator is not None
        encoders.add_separators(backend, first, separator, doubled)
    else:
        asked = [end for end in ("bos", "eos") if config.get(f"add_{end}_token")]
        add_ends(backend, {end: ids.get(end) for end in asked})


def _read_text(path: Path, max_bytes: int) -> str:
    StoredFile.at(path)  # refuses a pipe, which `open` would wait on, and a Git LFS pointer
    try:
        return read_user_text(path, max_bytes, "tokenizer file")
    except SettingsError as error:
        raise ModelLoadError(str(error)) from None


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    text = _read_text(path, layout.MAX_TOKENIZER_BYTES)
    try:
        backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise ModelLoadError(f"{path} is not a valid tokenizer: {str(error)[:200]!r}.") from None
    # Training leaves these in the file, and they would cut or pad prompts in silence.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return backend


def _build_backend(
    folder: Path, name: str, config: Mapping[str, Any]
) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Also returns defaults for the config."""
    if name in WORDPIECE_CLASSES and (path := folder / layout.WORDPIECE).exists():
        unknown = config.get("unk_token") or default_tokens(name)["unk_token"]
        return _wordpiece_backend(path, _added_token(unknown, special=True).content), {}
    if name == XLM_R_CLASS and (path := folder / layout.UNIGRAM).exists():
        return encoders.read_xlm_r(path), {}
    if name not in BYTE_LEVEL_CLASSES and (folder / layout.SENTENCEPIECE).exists():
        return read_sentencepiece(folder / layout.SENTENCEPIECE, config, is_followed(name))
    return _byte_level_backend(folder, name), {}


def _wordpiece_backend(path: Path, unknown: str) -> tokenizers.Tokenizer:
    """A token a line. Some tokens are characters that `splitlines` would take for a line's end."""
    lines = _read_text(path, MAX_MERGES_BYTES).removesuffix("\n").split("\n")
    if len(lines) > MAX_TOKENS:
        raise ModelLoadError(f"{path} has {len(lines):,} lines; the limit is {MAX_TOKENS:,}.")
    return encoders.wordpiece_backend({line: at for at, line in enumerate(lines)}, unknown, path)


def _byte_level_backend(folder: Path, name: str) -> tokenizers.Tokenizer:
    """From vocab.json and merges.txt, which leave the splitting of text to the class."""
    if name not in BYTE_LEVEL_CLASSES:
        raise ModelLoadError(
            f"{folder} has no {layout.TOKENIZER}, and its tokenizer_class is {shown(name)}. Only "
            f"{' and '.join(BYTE_LEVEL_CLASSES)} are built from {' and '.join(layout.BPE_FILES)}."
        )
    vocabulary_path, merges_path = (folder / each for each in layout.BPE_FILES)
    vocabulary = read_json_object(vocabulary_path)
    text = _read_text(merges_path, MAX_MERGES_BYTES)
    if not text.strip():
        raise ModelLoadError(f"{merges_path} is empty. Download it again.")
    merges = []
    for number, line in enumerate(text.split("\n"), start=1):
        pair = tuple(line.split())
        if not pair or line.startswith("#version"):
            continue
        if len(pair) != 2 or not all(token in vocabulary for token in (*pair, "".join(pair))):
            raise ModelLoadError(
                f"{merges_path}, line {number:,}: {shown(line)} is not two tokens of "
                f"{vocabulary_path.name} that merge into a third."
            )
        merges.append(pair)
    if not all(type(id_) is int and 0 <= id_ < MAX_TOKENS for id_ in vocabulary.values()):
        raise ModelLoadError(f"{vocabulary_path} must map tokens to ids below {MAX_TOKENS:,}.")
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    backend.decoder = decoders.ByteLevel()
    return backend


def _read_added_tokens(folder: Path, config: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    """added_tokens.json, in the form that newer configs have its entries."""
    special = [_added_token(one, True).content for one in _extra_tokens(config)]
    return {
        token_id: {"content": text, "special": text in special, "normalized": text not in special}
        for text, token_id in read_optional_object(folder / "added_tokens.json").items()
    }


def _extra_tokens(config: Mapping[str, Any]) -> Any:
    return config.get("extra_special_tokens") or config.get("additional_special_tokens") or []


def add_ends(backend: tokenizers.Tokenizer, ends: Mapping[str, int | None]) -> None:
    """Has the backend put tokens round a text. `ends` may have ids for "bos" and "eos"."""
    ends = {end: token_id for end, token_id in ends.items() if token_id is not None}
    backend.post_processor = processors.TemplateProcessing(
        single=[part for part in ("bos", "$A", "eos") if part in (*ends, "$A")],
        special_tokens=list(ends.items()),
    )


def _add_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> dict[str, str]:
    """Adds the tokens that only the config knows, and returns those with a name."""
    extra = _extra_tokens(config)
    by_name = {**config, **extra} if isinstance(extra, dict) else config
    named = {
        name: _added_token(entry, special=True)
        for name, entry in by_name.items()
        if name.endswith("_token") and entry and isinstance(entry, str | dict)
    }
    listed = [] if isinstance(extra, dict) else [_added_token(one, special=True) for one in extra]

    present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    named_contents = {token.content for token in named.values()}
    wanted = {}
    declared = config.get("added_tokens_decoder") or {}
    for token_id in sorted(declared, key=int):
        token = _added_token(declared[token_id], declared[token_id]["content"] in named_contents)
        if token != present.get(token.content):
            wanted[token.content] = token
    for token in (*named.values(), *listed):
        if token.content not in present:
            wanted.setdefault(token.content, token)
    if wanted:
        backend.add_tokens(list(wanted.values()))
    return {name: token.content for name, token in named.items()}


def _added_token(entry: str | Mapping[str, Any], special: bool) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=special)
    flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
    if special:
        flags["special"] = True
    return AddedToken(entry["content"], **flags)


def _read_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """Template files win over the config's entry."""
    paths = {path.stem: path for path in (folder / "additional_chat_templates").glob("*.jinja")}
    if (folder / "chat_template.jinja").exists():
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        return {name: _read_text(path, MAX_TEMPLATE_BYTES) for name, path in paths.items()}

    entry = config.get("chat_template")
    entry = entry or read_optional_object(folder / "chat_template.json").get("chat_template") or {}
    if isinstance(entry, str):
        return {"default": entry}
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        entry = {str(item.get("name")): item.get("template") for item in entry}
    if not isinstance(entry, dict) or not all(isinstance(text, str) for text in entry.values()):
        raise ModelLoadError(
            f"chat_template in {folder} must be a string or a list of named templates."
        )
    return entry
