"""Measures what a JSON schema adds to the steps of a batch.

Both sides make the same number of tokens, because the schema asks for more than fits. Prompts come
from the prefix cache and speculation is off, so only the masks differ, and nothing dilutes them.
"""

import argparse
import time

from pairs import DEFAULT_PAIRS, compare

from ebbtide import LLM, SamplingParams
from ebbtide.bench import options
from ebbtide.bench.offline.workloads import STANDARD_MODEL
from ebbtide.bench.report.results import cpu_name
from ebbtide.sampling_params import StructuredOutputsParams

BLOCK_SIZE = 16
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "job": {"type": "string", "maxLength": 40},
        "mood": {"enum": ["happy", "calm", "tired"]},
        "hobbies": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "job", "mood", "hobbies"],
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 100}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=STANDARD_MODEL)
    parser.add_argument("--quantization", choices=("int8", "int4"))
    parser.add_argument("--requests", type=options.count, default=16)
    parser.add_argument("--output-len", type=options.count, default=32, help="steps in a run")
    parser.add_argument("--pairs", type=options.count, default=DEFAULT_PAIRS)
    args = parser.parse_args()

    settings = {"quantization": args.quantization, "block_size": BLOCK_SIZE}
    with LLM(args.model, speculative_config="off", **settings) as llm:
        prompts = [prompt_for(llm, number) for number in range(args.requests)]

        def seconds(structure: StructuredOutputsParams | None) -> float:
            params = SamplingParams(
                temperature=0.8,
                max_tokens=args.output_len,
                ignore_eos=structure is None,
                structured_outputs=structure,
            )
            start = time.perf_counter()
            outputs = llm.generate(prompts, params, use_tqdm=False)
            elapsed = time.perf_counter() - start
            if any(len(each.outputs[0].token_ids) != args.output_len for each in outputs):
                raise SystemExit("A request ended early. Lower --output-len.")
            return elapsed

        structure = StructuredOutputsParams(json=SCHEMA)
        seconds(structure)
        result = compare(lambda: seconds(None), lambda: seconds(structure), args.pairs)
    print(f"{args.model} ({args.quantization or 'bf16'}) on {cpu_name()}, {args.requests} requests")
    print(result.describe("time with a schema over time without"))


def prompt_for(llm: LLM, number: int) -> list[int]:
    """One token past whole blocks, so that a cached prompt leaves one row to compute."""
    question = f"List the people of office {number} in JSON: name, age, job, mood and hobbies."
    tokenizer = llm.get_tokenizer()
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
    )
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    return token_ids[(len(token_ids) - 1) % BLOCK_SIZE :]


if __name__ == "__main__":
    main()
