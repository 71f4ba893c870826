"""Checks that a draft model's token ids mean what its target's do."""

from pathlib import Path

from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError, SettingsError
from ebbtide.weights import layout
from ebbtide.weights.content import file_digest
from ebbtide.weights.files import ModelFiles
from ebbtide.weights.gguf.tokens import TOKENS, TokenKind, token_kinds
from ebbtide.weights.json_files import read_json_object


def check_same_vocabulary(
    target: ModelFiles, target_size: int, draft: ModelFiles, draft_size: int
) -> None:
    """The sizes are the embeddings' rows. With one tokenizer they may differ by padding."""
    difference = None
    if not (_has_tokens(target) and _has_tokens(draft)):
        if draft_size != target_size:
            difference = f"it has {draft_size:,} tokens, not {target_size:,}"
    elif draft_size != target_size or not _have_equal_files(target, draft):
        difference = _difference(target, draft, min(target_size, draft_size))
    if difference:
        raise SettingsError(
            f"the draft model {draft.name} has another vocabulary than {target.name}: "
            f"{difference}. Choose a draft with the same tokenizer, or the method ngram."
        )


def _have_equal_files(target: ModelFiles, draft: ModelFiles) -> bool:
    if target.gguf or draft.gguf:
        return False
    own, other = target.folder / layout.TOKENIZER, draft.folder / layout.TOKENIZER
    return file_digest(own) == file_digest(other)


def _difference(target: ModelFiles, draft: ModelFiles, fewest_rows: int) -> str | None:
    """Special tokens that only one of the two has added make none."""
    target_count, target_tokens = _tokens_of(target)
    draft_count, draft_tokens = _tokens_of(draft)
    # GGUF does not tell the special tokens that end a vocabulary from those that were added.
    if draft_count != target_count and not (target.gguf or draft.gguf):
        return f"it has {draft_count:,} tokens, not {target_count:,}"
    if fewest_rows < (count := max(target_count, draft_count)):
        return f"one of them has rows for only {fewest_rows:,} of the {count:,} tokens"
    for token_id, token in target_tokens.items():
        if (other := draft_tokens.get(token_id, token)) != token:
            return f"its token {token_id} is {shown(other)}, not {shown(token)}"
    return None


def _has_tokens(files: ModelFiles) -> bool:
    if files.gguf is None:
        return (files.folder / layout.TOKENIZER).is_file()
    return TOKENS in files.gguf.metadata


def _tokens_of(files: ModelFiles) -> tuple[int, dict[int, str]]:
    """The number of tokens without the added ones, and the tokens by id.

    Of a GGUF file only the ordinary ones, since the converter respells some of the others.
    """
    if files.gguf is None:
        return _read_tokens(files.folder / layout.TOKENIZER)
    tokens, kinds = files.gguf.array(TOKENS, of_strings=True).strings(), token_kinds(files.gguf)
    ordinary = {at: token for at, token in enumerate(tokens) if kinds[at] == TokenKind.NORMAL}
    return max(ordinary, default=-1) + 1, ordinary


def _read_tokens(path: Path) -> tuple[int, dict[int, str]]:
    content = read_json_object(path)
    try:
        vocab = content["model"]["vocab"]
        if isinstance(vocab, dict):
            tokens = {token_id: token for token, token_id in vocab.items()}
        else:  # a unigram model lists each token with its score
            tokens = {token_id: entry[0] for token_id, entry in enumerate(vocab)}
        tokens |= {added["id"]: added["content"] for added in content.get("added_tokens") or ()}
    except (KeyError, IndexError, TypeError):
        raise ModelLoadError(f"{path} has no vocabulary that can be read.") from None
    return len(vocab), tokens
