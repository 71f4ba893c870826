"""What speculative decoding gains for one request, and what it costs in a full batch.

    python benchmarks/speculation.py draft --mt-bench question.jsonl [--openvino CACHE_DIR]
    python benchmarks/speculation.py edit
    python benchmarks/speculation.py busy --mt-bench question.jsonl

Times are wall times with the prompt included, and every answer is compared with the plain one.
"""

import argparse
import inspect
import json
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import pairs
from peers.install import Peers

from ebbtide import LLM, SamplingParams
from ebbtide.bench.report import acceptance, results
from ebbtide.config.model import ModelSettings
from ebbtide.platform.system import default_num_threads
from ebbtide.weights.files import locate_model

SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
DEFAULT_MODELS = {"draft": "1.7B", "edit": "1.7B", "busy": "360M"}
DEFAULT_OUTPUT_LENS = {"draft": 128, "edit": 256, "busy": 64}
NOTICE = """\
The reading room on the second floor will be closed from Monday to Wednesday while the heating is \
replaced. During those days, readers may use the tables in the entrance hall, where the staff will \
bring any book that is ordered before noon. Loans that fall due in that time are extended by one \
week, and no fines will be charged. The lift will be kept for the builders, so please ask at the \
desk if you cannot take the stairs. The reading room will open again on Thursday at nine, and we \
are sorry for the noise and the dust until then."""


def load(args, speculative_config):
    llm = LLM(
        args.model,
        speculative_config=speculative_config,
        quantization=args.quantization,
        enable_prefix_caching=False,
    )
    llm.generate("Count to ten: one, two,", SamplingParams(max_tokens=8), use_tqdm=False)
    return llm


def draft_config(args):
    return {"model": args.draft, "quantization": args.draft_quantization}


def timed(llm, prompts, params):
    """The seconds, and each prompt's output."""
    start = time.perf_counter()
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
    return time.perf_counter() - start, outputs


def chat_prompts(llm, questions):
    tokenizer, prompts = llm.get_tokenizer(), []
    for question in questions:
        messages = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompts.append(tokenizer.encode(text, add_special_tokens=False))
    return prompts


def first_turns(args, per_category):
    """The first questions of each category, a round of all the categories at a time."""
    if args.mt_bench is None:
        sys.exit(f"{args.case} needs --mt-bench, MT-Bench's question.jsonl")
    by_category = defaultdict(list)
    for line in filter(str.strip, args.mt_bench.read_text(encoding="utf-8-sig").splitlines()):
        record = json.loads(line)
        by_category[record["category"]].append(record["turns"][0])
    rounds = list(zip(*by_category.values(), strict=False))[:per_category]
    return [question for questions in rounds for question in questions][: args.num_prompts]


def one_at_a_time(name, plain, drafting, prompts, params):
    """Each prompt runs on both engines in turn, so that a drift in speed favours neither."""
    seconds, decoding, num_tokens = defaultdict(float), defaultdict(float), 0
    before = acceptance.from_metrics(drafting.get_metrics())
    for index, prompt in enumerate(prompts):
        answers = []
        for llm in (plain, drafting) if index % 2 else (drafting, plain):
            elapsed, (output,) = timed(llm, [prompt], params)
            seconds[llm] += elapsed
            decoding[llm] += output.metrics.last_token_ts - output.metrics.first_token_ts
            answers.append(output.outputs[0].token_ids)
        if answers[0] != answers[1]:
            sys.exit(f"{name}: the answers to prompt {index} differ")
        num_tokens += len(answers[0])
    print(speed_line(name, num_tokens / seconds[plain], num_tokens / seconds[drafting]), end="")
    print(f"; {decoding[plain] / decoding[drafting]:.2f}x after the first token", end="")
    if drafts := acceptance.figures(before, acceptance.from_metrics(drafting.get_metrics())):
        rate, count = drafts["spec_decode_acceptance_rate"], drafts["spec_decode_draft_tokens"]
        print(f"; {rate:.0f}% of {count} draft tokens accepted", end="")
    print(f"; {num_tokens} tokens from {len(prompts)} prompts", flush=True)


def speed_line(name, plain, drafting):
    return f"{name}: {drafting / plain:.2f}x, {plain:.2f} to {drafting:.2f} tokens/s"


def run_draft(args):
    with load(args, "off") as plain, load(args, draft_config(args)) as drafting:
        prompts = chat_prompts(plain, first_turns(args, per_category=2))
        for temperature in args.temperatures:
            params = SamplingParams(temperature=temperature, seed=0, max_tokens=args.output_len)
            one_at_a_time(
                f"Ebbtide at temperature {temperature:g}", plain, drafting, prompts, params
            )
    if args.openvino:
        run_openvino(args, prompts)


def run_openvino(args, prompts):
    peers = Peers(args.openvino)
    job = {
        "prompts": prompts,
        "temperatures": args.temperatures,
        "output_len": args.output_len,
        "threads": default_num_threads(),
        "draft_lengths": args.openvino_draft_lengths,
    }
    for role, name in (("model", args.model), ("draft", args.draft)):
        folder = locate_model(ModelSettings(model=name), with_weights=True).folder
        job[role] = str(peers.openvino_model(folder, name))
    script = Path(__file__).parent / "peers" / "speculate_openvino.py"
    command = [peers.python("openvino"), script, json.dumps(job)]
    done = subprocess.run(command, env=peers.environment(), stdout=subprocess.PIPE, check=True)
    for temperature, length, plain, drafting in json.loads(done.stdout.splitlines()[-1]):
        name = f"OpenVINO GenAI at temperature {temperature:g}, drafts of {length}"
        print(speed_line(name, plain, drafting))


def run_edit(args):
    source = inspect.getsource(pairs.compare)
    tasks = {
        "Text": f"Repeat this notice word for word, but change Thursday to Friday.\n\n{NOTICE}",
        "Source": f"Repeat this code, but rename `result` to `outcome`.\n\n```\n{source}```",
    }
    params = SamplingParams(temperature=0, max_tokens=args.output_len)
    with load(args, "off") as plain, load(args, None) as drafting:
        for name, task in tasks.items():
            one_at_a_time(name, plain, drafting, chat_prompts(plain, [task]), params)


def compare_batches(args, name, plain, config, prompts, params):
    answers = []

    def run(llm):
        seconds, outputs = timed(llm, prompts, params)
        answers.append([output.outputs[0].token_ids for output in outputs])
        return seconds

    with load(args, config) as drafting:
        comparison = pairs.compare(lambda: run(plain), lambda: run(drafting), args.pairs)
        counts = acceptance.from_metrics(drafting.get_metrics())
    if any(answer != answers[0] for answer in answers):
        sys.exit(f"{name}: the answers differ")
    print(comparison.describe(f"Time with {name} over plain"), end="; ")
    print(f"{counts.num_accepted_tokens} of {counts.num_draft_tokens} accepted", flush=True)


def run_busy(args):
    params = SamplingParams(temperature=0, max_tokens=args.output_len, ignore_eos=True)
    with load(args, "off") as plain:
        prompts = chat_prompts(plain, first_turns(args, per_category=8))
        prompts = [prompt[-args.input_len :] for prompt in prompts]
        compare_batches(args, "n-grams", plain, None, prompts, params)
        compare_batches(args, "a draft model", plain, draft_config(args), prompts, params)


def main():
    cases = {"draft": run_draft, "edit": run_edit, "busy": run_busy}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("case", choices=cases)
    add("--model", help="default: SmolLM2-1.7B; 360M for busy")
    add("--quantization")
    add("--draft", default=SMOL.format("135M"))
    add("--draft-quantization", help="int8, int4 or none")
    add("--mt-bench", type=Path, metavar="FILE")
    add("--num-prompts", type=int, help="default: 16 for draft, 64 for busy")
    add("--input-len", type=int, default=48, help="for busy, which keeps prompts' ends")
    add("--output-len", type=int, help="default: 128 for draft, 256 for edit, 64 for busy")
    add("--temperatures", type=float, nargs="+", default=[0.0, 0.7])
    add("--pairs", type=int, default=pairs.DEFAULT_PAIRS)
    add("--openvino", type=Path, metavar="DIR", help="also run it, from this cache folder")
    add("--openvino-draft-lengths", type=int, nargs="+", default=[3, 5])
    args = parser.parse_args()
    args.model = args.model or SMOL.format(DEFAULT_MODELS[args.case])
    args.output_len = args.output_len or DEFAULT_OUTPUT_LENS[args.case]
    print(f"{args.model}, {default_num_threads()} threads of {results.cpu_name()}", flush=True)
    cases[args.case](args)


if __name__ == "__main__":
    main()
