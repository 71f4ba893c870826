"""Runs llama.cpp's converter on a model with a made-up tokenizer. Runs in its environment.

convert_random.py LLAMA_CPP_FOLDER [the converter's arguments]
"""

import json
import sys

sys.path.insert(0, sys.argv.pop(1))

import convert_hf_to_gguf
from conversion.base import ModelBase, TextModel
from conversion.gemma import Gemma4Model

# It knows tokenizers by a hash, and refuses any other.
TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
TextModel._set_vocab_glm = TextModel._set_vocab_gpt2
Gemma4Model.set_vocab = TextModel._set_vocab_gpt2
# It reads config.json through transformers, whose newer releases rename Granite's layer types.
ModelBase.load_hparams = staticmethod(
    lambda folder, *_, **__: json.loads((folder / "config.json").read_text())
)
convert = convert_hf_to_gguf.main

if __name__ == "__main__":
    convert()
