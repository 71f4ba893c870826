"""How far a model's answers about images are from those of transformers in fp32.

    python benchmarks/image_accuracy.py first.jpg second.jpg [--cases wide two] [--model FILE.gguf]

Each case is a chat through `LLM`. transformers' own processor makes its prompt and its pixels, and
scores our answer. The exit status is 1 if a prompt's tokens differ, or a mean KL is above 0.005.
"""

import argparse
import sys

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from ebbtide import LLM, SamplingParams
from ebbtide.bench import options

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MOST_KL = 0.005
_ONE_TILE, _FEW_TILES = {"do_image_splitting": False}, {"size": {"longest_edge": 1024}}
# Which of the two images, cut to which width and height, and the processor's settings.
CASES = {
    "square": ([(1, (300, 300))], _ONE_TILE),
    "wide": ([(0, (640, 213))], _FEW_TILES),
    "tall": ([(1, (181, 427))], _FEW_TILES),
    "two": ([(0, (640, 427)), (1, (427, 427))], _ONE_TILE),
    "default": ([(0, (640, 427))], {}),
}


def cut(image, size):
    left, top = ((whole - part) // 2 for whole, part in zip(image.size, size, strict=True))
    return image.crop((left, top, left + size[0], top + size[1]))


def chat_with(parts):
    """A second image comes in a second turn."""
    first, *others = parts
    messages = [{"role": "user", "content": [first, _text("Describe this image in detail.")]}]
    for part in others:
        messages.append({"role": "assistant", "content": [_text("It shows a building.")]})
        messages.append({"role": "user", "content": [part, _text("Describe both images.")]})
    return messages


def _text(text):
    return {"type": "text", "text": text}


def compare(llm, reference, processor, images, settings, num_tokens):
    """Returns whether the prompts are equal, their length, the KL at each token, and our answer."""
    vocab_size = reference.config.text_config.vocab_size
    params = SamplingParams(
        temperature=0, max_tokens=num_tokens, ignore_eos=True, logprobs=-1, detokenize=False
    )
    chat = chat_with([{"type": "image_pil", "image_pil": image} for image in images])
    (result,) = llm.chat(chat, params, use_tqdm=False, mm_processor_kwargs=settings or None)
    (answer,) = result.outputs
    ours = np.full((num_tokens, vocab_size), -np.inf)
    for row, entries in zip(ours, answer.logprobs, strict=True):
        row[list(entries)] = [entry.logprob for entry in entries.values()]

    chat = chat_with([{"type": "image"} for _ in images])
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[images], return_tensors="pt", **settings)
    prompt = inputs.pop("input_ids")[0].tolist()
    ids = torch.tensor([prompt + list(answer.token_ids[:-1])])
    with torch.no_grad():
        output = reference(ids, pixel_values=inputs["pixel_values"], logits_to_keep=num_tokens)
    theirs = output.logits[0].double().log_softmax(-1).numpy()
    listed = np.isfinite(ours)  # all but the ids that the tokenizer lacks
    kl = (np.exp(theirs) * (theirs - np.where(listed, ours, theirs))).sum(axis=1)
    return prompt == result.prompt_token_ids, len(prompt), kl, processor.decode(answer.token_ids)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("images", nargs=2, type=options.path, help="photos of at least 640 by 427 pixels")
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--model", default=SMOLVLM, help="another form of the reference, such as a GGUF file")
    add("--reference", default=SMOLVLM, help="a model of the SmolVLM family")
    add("--quantization", choices=("int8", "int4"))
    add("--tokens", type=int, default=48, help="of each answer")
    add("--threads", type=int)
    args = parser.parse_args()

    photos = [Image.open(path).convert("RGB") for path in args.images]
    processor = AutoProcessor.from_pretrained(args.reference)
    reference = AutoModelForImageTextToText.from_pretrained(args.reference, dtype=torch.float32)
    engine = {"quantization": args.quantization, "num_threads": args.threads, "max_num_seqs": 1}
    passed = True
    with LLM(args.model, max_logprobs=-1, max_num_batched_tokens=256, **engine) as llm:
        for name in args.cases:
            cuts, settings = CASES[name]
            images = [cut(photos[index], size) for index, size in cuts]
            same, length, kl, answer = compare(
                llm, reference, processor, images, settings, args.tokens
            )
            print(
                f"{name}: {length:,} prompt tokens, {'the same' if same else 'DIFFERENT'}; "
                f"KL mean {kl.mean():.6f}, most {kl.max():.6f}; {answer[:70]!r}",
                flush=True,
            )
            passed &= same and kl.mean() <= MOST_KL
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
