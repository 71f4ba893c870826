"""Whether GGUF files from llama.cpp's own converter, with their mmproj, agree with transformers.

    python -m benchmarks.image_gguf LLAMA_CPP_SOURCE [FAMILY ...]

The models are the tests' tiny random ones, so it needs the `test` extra. The exit status is 1 if a
family's logprobs for a prompt with two images are not within the tests' tolerance.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenizers import Tokenizer

from ebbtide import EbbtideError
from ebbtide.bench import options
from ebbtide.types.errors import ModelLoadError
from tests.checkpoints import edit_json, read_tensors, write_tensors
from tests.models.comparing import TOLERANCE
from tests.models.towers.running import errors_of, run
from tests.vision_checkpoints import VISION_FAMILIES, VOCAB_SIZE, save_vision_model
from tests.vision_gguf_files import model_for_gguf, sizes_for_gguf

CONVERTER = Path(__file__).with_name("peers") / "convert_random.py"


def make_like_published(source):
    """In what the converter relies on."""
    config = json.loads((source / "config.json").read_text())
    if config["model_type"] == "gemma4_unified":
        edit_json(source / "config.json", audio_config={"audio_embed_dim": 4})
    if config["text_config"]["model_type"] == "llama":
        text = config["text_config"] | {"architectures": ["LlamaForCausalLM"]}
        edit_json(source / "config.json", text_config=text)
    if config["model_type"] == "gemma3":
        old, new = "vision_tower.", "vision_tower.vision_model."
        tensors = read_tensors(source).items()
        write_tensors(source, {name.replace(old, new): values for name, values in tensors})
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    unused = range(tokenizer.get_vocab_size(), VOCAB_SIZE)
    tokenizer.add_special_tokens([f"<unused{number}>" for number in unused])
    tokenizer.save(str(source / "tokenizer.json"))


def convert(args, source, folder, has_mtp):
    """Returns the model's file, with its mmproj beside it."""
    folder.mkdir()
    make_like_published(source)
    of_text = ["--no-mtp"] if has_mtp else []
    for name, flags in (("model.gguf", of_text), ("mmproj-model.gguf", ["--mmproj"])):
        command = [args.python, CONVERTER, args.llama_cpp, source, "--outtype", "f16", *flags]
        done = subprocess.run(
            [*command, "--outfile", folder / name], capture_output=True, text=True
        )
        if done.returncode:
            raise ModelLoadError(f"the converter failed: {done.stderr[-600:]}")
    return folder / "model.gguf"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("llama_cpp", type=options.path, help="its source, for the converter")
    add("families", nargs="*", default=list(VISION_FAMILIES))
    add("--python", default=sys.executable, help="that has the converter's dependencies")
    args = parser.parse_args()
    passed = True
    for family in args.families:
        with tempfile.TemporaryDirectory() as scratch:
            model = model_for_gguf(family)
            source = save_vision_model(model, family, Path(scratch) / "source")
            try:
                path = convert(args, source, Path(scratch) / "gguf", family.startswith("qwen3_5"))
                result = run(path, family, **sizes_for_gguf(family))
            except EbbtideError as problem:
                print(f"{family}: {problem}", flush=True)
                passed = False
                continue
        error = errors_of(result, family, model).mean()
        print(f"{family}: the mean error of a logprob is {error:.4f}", flush=True)
        passed &= error < TOLERANCE
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
