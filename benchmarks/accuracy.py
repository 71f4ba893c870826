"""How close Ebbtide's next-token distributions are to those of transformers in fp32.

    python benchmarks/accuracy.py wiki.test.txt --tokens 8000

Drives the CPU runner directly: through `LLM`, every logprob would become a Python object.
"""

import argparse
import gc
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModelForCausalLM, AutoTokenizer

from ebbtide.backends.cpu.runner import StepShape
from ebbtide.backends.cpu.standalone import Chunk, Standalone
from ebbtide.config.model import ModelSettings
from ebbtide.io.user_text import read_user_text
from ebbtide.models.build import build_model, fetch_model
from ebbtide.platform.system import default_num_threads
from ebbtide.types.arrays import Float32Array
from ebbtide.types.errors import EbbtideError, SettingsError
from ebbtide.types.step import SamplerSpec

MAX_TEXT_BYTES = 64 * 2**20
CHUNK = 256  # positions whose logits are held at once


@dataclass(frozen=True)
class Accuracy:
    instruction_set: str
    num_tokens: int
    mean_kl: float  # nats, of Ebbtide's distribution from the reference's
    max_kl: float
    agreement: float  # the share of positions with the same best token


def our_logits(standalone: Standalone, token_ids: list[int]) -> Iterator[Float32Array]:
    standalone.tables.tokens[0, : len(token_ids)] = token_ids
    sampler = SamplerSpec(prompt_len=len(token_ids))
    for start in range(0, len(token_ids), CHUNK):
        length = min(CHUNK, len(token_ids) - start)
        batch = standalone.batch([Chunk(0, start, length, num_outputs=length)], sampler)
        yield standalone.runner.logits_of(batch)


class _AsFloat32(torch.nn.Module):
    """Widens a weight each time that it is used, which is exact and halves the memory."""

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def reference_states(
    folder: Path, pieces: list[list[int]]
) -> tuple[list[torch.Tensor], torch.nn.Module]:
    """Also returns the head. The rest is freed, so that both models are never in memory at once."""
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    for module in list(reference.modules()):
        for name in dict(module.named_parameters(recurse=False)):
            register_parametrization(module, name, _AsFloat32(), unsafe=True)
    outputs = (reference.base_model(torch.tensor([piece]), use_cache=False) for piece in pieces)
    return [output.last_hidden_state[0] for output in outputs], reference.lm_head


@torch.inference_mode()
def measure(name: str, text: str, num_tokens: int, window: int) -> Accuracy:
    """Scores the text's first `num_tokens` tokens, cut into separate texts of `window` tokens."""
    settings = ModelSettings(model=name, max_model_len=window)
    files = fetch_model(settings)
    model = build_model(files, settings)
    token_ids = AutoTokenizer.from_pretrained(files.folder).encode(text, verbose=False)[:num_tokens]
    if len(token_ids) < num_tokens:
        raise SettingsError(f"the text has {len(token_ids):,} tokens, not {num_tokens:,}.")
    pieces = [token_ids[start : start + window] for start in range(0, num_tokens, window)]
    all_states, head = reference_states(files.folder, pieces)
    gc.collect()  # the reference's modules are in cycles

    shape = StepShape(max_tokens=CHUNK, max_slots=1, block_size=16, max_top_logprobs=0)
    standalone = Standalone(model, default_num_threads(), shape, context=window)

    divergences, agreements = [], []
    for piece, states in zip(pieces, all_states, strict=True):
        for logits, chunk in zip(our_logits(standalone, piece), states.split(CHUNK), strict=True):
            # In float32, the rounding of a sum this long would be as large as the result.
            ours = torch.from_numpy(logits).double().log_softmax(-1)
            theirs = head(chunk).double().log_softmax(-1)
            divergences.append((theirs.exp() * (theirs - ours)).sum(-1))
            agreements.append(ours.argmax(-1) == theirs.argmax(-1))
    divergence = torch.cat(divergences)
    return Accuracy(
        instruction_set=standalone.runner.instruction_set,
        num_tokens=len(divergence),
        mean_kl=divergence.mean().item(),
        max_kl=divergence.max().item(),
        agreement=torch.cat(agreements).double().mean().item(),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=8000, help="how many to score")
    parser.add_argument("--window", type=int, default=2000, help="the length of each context")
    args = parser.parse_args()
    if min(args.tokens, args.window) < 1:
        parser.error("--tokens and --window must be at least 1")
    try:
        text = read_user_text(args.text, MAX_TEXT_BYTES, "text file")
        result = measure(args.model, text, args.tokens, args.window)
    except (EbbtideError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"{args.model} on {result.instruction_set}, against transformers in fp32")
    print(f"tokens           {result.num_tokens:,} in windows of {args.window:,}")
    print(f"KL divergence    mean {result.mean_kl:.6f}, largest {result.max_kl:.4f}")
    print(f"same best token  {result.agreement:.2%}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
