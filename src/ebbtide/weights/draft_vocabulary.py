"""Checks that a draft model's token ids mean what its target's do."""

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
    if difference := _difference(target, target_size, draft, draft_size):
        raise SettingsError(
            f"the draft model {draft.name} has another vocabulary than {target.name}: "
            f"{difference}. Choose a draft with the same tokenizer, or the method ngram."
        )


def _difference(
    target: ModelFiles, target_size: int, draft: ModelFiles, draft_size: int
) -> str | None:
    """Special tokens that only one of the two has added make none."""
    if not (_has_tokens(target) and _has_tokens(draft)):
        problem = f"it has {draft_size:,} tokens, not {target_size:,}"
        return None if draft_size == target_size else problem
    has_gguf = target.gguf or draft.gguf
    digests = (file_digest(files.folder / layout.TOKENIZER) for files in (target, draft))
    if draft_size == target_size and not has_gguf and len(set(digests)) == 1:
        return None
    target_count, target_tokens = _tokens_of(target)
    draft_count, draft_tokens = _tokens_of(draft)
    # GGUF does not tell the special tokens that end a vocabulary from those that were added.
    if draft_count != target_count and not has_gguf:
        return f"it has {draft_count:,} tokens, not {target_count:,}"
    if (fewest_rows := min(target_size, draft_size)) < (count := max(target_count, draft_count)):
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
    if (gguf := files.gguf) is not None:
        tokens, kinds = gguf.array(TOKENS, of_strings=True).strings(), token_kinds(gguf)
        ordinary = {at: token for at, token in enumerate(tokens) if kinds[at] == TokenKind.NORMAL}
        return max(ordinary, default=-1) + 1, ordinary
    path = files.folder / layout.TOKENIZER
    content = read_json_object(path)
    try:
        vocab = content["model"]["vocab"]
        if isinstance(vocab, dict):
            by_id = {token_id: token for token, token_id in vocab.items()}
        else:  # a unigram model lists each token with its score
            by_id = {token_id: entry[0] for token_id, entry in enumerate(vocab)}
        by_id |= {added["id"]: added["content"] for added in content.get("added_tokens") or ()}
    except (KeyError, IndexError, TypeError):
        raise ModelLoadError(f"{path} has no vocabulary that can be read.") from None
    return len(vocab), by_id
