"""`suffix` gives the prompt that the model's card prescribes."""

import pytest
import tokenizers

from ebbtide.serving.inputs.infill import infill
from ebbtide.types.errors import InvalidRequestError
from tests.checkpoints import TOKENIZER_SIZE, write_checkpoint

TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


def test_a_suffix_is_the_spelled_out_prompt_and_the_middle_ends_with_its_file(launch, tmp_path):
    folder = write_checkpoint(tmp_path / "model", vocab_size=TOKENIZER_SIZE + len(TOKENS))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    server = launch(model=folder).ready()
    fields = {"return_token_ids": True, "ignore_eos": True}
    spelled = server.complete(prompt="<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>", **fields)
    assert (
        server.complete(prompt="a", suffix="b", **fields).json["choices"] == spelled.json["choices"]
    )
    [ended] = server.complete(suffix="b", allowed_token_ids=[TOKENIZER_SIZE + 3]).json["choices"]
    assert (ended["text"], ended["finish_reason"]) == ("", "stop")
    for wrong in ({"echo": True}, {"prompt": [5]}):
        assert server.complete(suffix="b", **wrong).error["param"] == "suffix"


def test_mistral_takes_the_suffix_first_and_other_models_none():
    assert infill("a", "b", {"[PREFIX]": 1, "[SUFFIX]": 2}).prompt == "[SUFFIX]b[PREFIX]a"
    with pytest.raises(InvalidRequestError, match="no tokens"):
        infill("a", "b", {"<|fim_prefix|>": 1})
