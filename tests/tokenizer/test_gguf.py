"""Tokenizers from GGUF files, against the source's own and against SentencePiece's plain rule."""

import itertools
import random

import pytest
import tokenizers

from ebbtide.tokenizer.gguf_splits import SPLITTINGS
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.weights.gguf.model import open_gguf
from ebbtide.weights.gguf.tokens import end_token_ids
from tests.gguf_files import vocabulary, write_gguf

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
PIECES = [
    "".join(letters) for size in (1, 2, 3) for letters in itertools.product("ab▁", repeat=size)
]


def test_a_real_vocabulary_gives_the_ids_of_its_tokenizer_json(smol_135m, tmp_path):
    metadata = vocabulary(smol_135m) | {"tokenizer.ggml.pre": "smollm"}
    ours = Tokenizer(open_gguf(write_gguf(tmp_path / "v.gguf", metadata, {})))
    theirs = tokenizers.Tokenizer.from_file(str(smol_135m / "tokenizer.json"))
    pieces = [" ", "  ", "\n", "12", "It's", " naïve", "你好", "🦙", "...", "<|im_end|>", "'LL"]
    draw = random.Random(0)
    for _ in range(300):
        text = "".join(draw.choices(pieces, k=8))
        assert ours.encode(text) == theirs.encode(text).ids
        assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize(
    ("name", "words"),
    {
        "gpt-2": "It|'|S| McCoy|'s| 12345|!|\n|\n|x",
        "smollm": "It|'|S| McCoy|'s| |1|2|3|4|5|!|\n|\n|x",
        "llama-bpe": "It|'S| McCoy|'s| |123|45|!\n\n|x",
        "qwen2": "It|'S| McCoy|'s| |1|2|3|4|5|!\n\n|x",
        "qwen35": "It|'S| Mq\u0301Coy|'s| |1|2|3|4|5|!\n\n|x",
        "deepseek-v3": "It|'S| McCoy|'s| |123|45|!\n\n|x|你好|y",
        "tekken": "It|'S| Mc|Coy|'s| |1|2|3|4|5|!\n\n|x",
        "gpt-4o": "It'S| Mc|Coy's| |123|45|!\n\n|x",
    }.items(),
)
def test_each_family_cuts_words_its_own_way(name, words):
    split = tokenizers.pre_tokenizers.Split
    steps = [split(tokenizers.Regex(each), "isolated") for each in SPLITTINGS[name].patterns]
    cut = tokenizers.pre_tokenizers.Sequence(steps).pre_tokenize_str(words.replace("|", ""))
    assert [word for word, _ in cut] == words.split("|")


def joined_by_score(text, scores):
    symbols = list(text)
    while pairs := [
        (-scores[left + right], at)
        for at, (left, right) in enumerate(itertools.pairwise(symbols))
        if left + right in scores
    ]:
        _, at = min(pairs)
        symbols[at : at + 2] = [symbols[at] + symbols[at + 1]]
    fallen_back = (
        [each] if each in scores else [BYTES[b] for b in each.encode()] for each in symbols
    )
    return list(itertools.chain(*fallen_back))


@pytest.mark.parametrize("space_prefix", [True, False])
def test_sentencepiece_joins_the_best_pair_first(tmp_path, space_prefix):
    draw = random.Random(0)
    # Runs of spaces tie for last place, as they do in Llama's vocabulary.
    scores = {piece: -draw.random() if piece.strip("▁") else -1e9 for piece in PIECES}
    for piece in ("aa", "bb", "aba", "bab", "a▁a", "b▁b", "▁a▁", "▁b▁"):
        del scores[piece]
    tokens = ["<unk>", "<s>", "</s>", "<end_of_turn>", "<b>", *BYTES, *scores, "[PAD]"]
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [scores.get(token, 0.0) for token in tokens],
        "tokenizer.ggml.token_type": [2, 3, 3, 1, 4] + [6] * 256 + [1] * len(scores) + [5],
        "tokenizer.ggml.add_space_prefix": space_prefix,
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}",
        "tokenizer.chat_template.tool_use": "tools",
    }
    model = open_gguf(write_gguf(tmp_path / "v.gguf", metadata, {}))
    tokenizer = Tokenizer(model)
    for _ in range(300):
        texts = ["".join(draw.choices("aabb   é", k=draw.randint(1, 12))) for _ in range(2)]
        first, second = (
            joined_by_score(("▁" * space_prefix + text).replace(" ", "▁"), scores) for text in texts
        )
        found = tokenizer.tokenize("<b>".join(texts), add_special_tokens=True)
        assert found == ["<s>", *first, "<b>", *second]
        assert tokenizer.decode(tokenizer.encode(texts[0]), skip_special_tokens=True) == texts[0]
    assert end_token_ids(model) == (2, 3)
    assert tokenizer.all_special_ids == [0, 1, 2, 3]
    assert len(tokenizer) == len(tokens) - 1
    assert tokenizer.chat.templates.keys() == {"default", "tool_use"}
    messages = [{"role": "user", "content": "a"}]
    assert tokenizer.apply_chat_template(messages, tokenize=False) == "<s>a"


def test_gemma_4s_vocabulary_follows_its_merges_and_knows_its_ends(tmp_path):
    marks = ["<eos>", "<bos>", "<unk>", "<turn|>", "<|tool_response>", "<|channel>"]
    tokens = [*marks, "</s>", "a", "b", "▁", "\n", "ab", "▁a", "\n\n", *BYTES]
    metadata = {
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3, 3, 3, 3, 4, 4] + [1] * 8 + [6] * 256,
        "tokenizer.ggml.merges": ["\n \n", "▁ a", "a b"],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.add_bos_token": False,  # llama.cpp adds it all the same
    }
    model = open_gguf(write_gguf(tmp_path / "v.gguf", metadata, {}))
    tokenizer, text = Tokenizer(model), "ab ab\n\n\n<|channel>é"
    ids = tokenizer.encode(text)
    expected = ["<bos>", "ab", "▁a", "b", "\n\n", "\n", "<|channel>", "<0xC3>", "<0xA9>"]
    assert [tokens[each] for each in ids] == expected
    assert tokenizer.decode(ids[1:]) == text
    assert end_token_ids(model) == (0, 3, 4)
