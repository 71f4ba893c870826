"""Runs one workload under several settings in turns, for `presets.py` and `flag_effects.py`."""

import contextlib
import statistics

from pairs import DEFAULT_PAIRS

from ebbtide.bench.serve.load import Target, run_load
from ebbtide.bench.serve.local_server import local_server

CONTROL = "control"
GREEDY = {"ignore_eos": True, "temperature": 0}


def add_arguments(parser, parts):
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", "-q")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=DEFAULT_PAIRS)


def common_settings(args):
    """On random words a model soon loops, which would flatter drafts."""
    return {"quantization": args.quantization, "speculative_config": "off"}


@contextlib.contextmanager
def serving(args, settings):
    """Yields what sends requests to a server with these settings, and returns the load."""
    model = {"model": args.model, "served_model_name": "model"}
    with local_server([model], **common_settings(args), **settings) as server:

        def send(requests, concurrency=None):
            load = run_load(
                Target(server.address, "model", extra_body=GREEDY), requests, concurrency
            )
            for outcome in load.outcomes:
                if outcome.error:
                    raise SystemExit(f"a request failed: {outcome.error}")
            return load

        yield send


def take_turns(open_variant, variants, warm_up, measure, rounds):
    """Returns each variant's figures, round by round. The first is run twice, as its own control.

    All stay loaded. `measure` takes what `open_variant` yields, and the round's number as a seed.
    """
    variants = variants | {CONTROL: next(iter(variants.values()))}
    figures = {name: [] for name in variants}
    with contextlib.ExitStack() as stack:
        opened = [
            (name, stack.enter_context(open_variant(each))) for name, each in variants.items()
        ]
        for _, variant in opened:
            warm_up(variant)
        for number in range(rounds):
            first = number % len(opened)
            for name, variant in opened[first:] + opened[:first]:
                figures[name].append(measure(variant, number))
    return figures


def ratios(figures, name, figure):
    """Over the first variant's figure in the same round."""
    pairs = zip(figures[name], next(iter(figures.values())), strict=True)
    return [own[figure] / first[figure] for own, first in pairs]


def print_table(title, figures):
    """Medians, each with the median and the range of its ratios to the first row."""
    first, rounds = next(iter(figures.items()))
    print(f"\n{title}; {len(rounds)} rounds\n\n| | {' | '.join(rounds[0])} |")
    print("|---" * (len(rounds[0]) + 1) + "|")
    for name, runs in figures.items():
        cells = []
        for figure in rounds[0]:
            cell = f"{statistics.median(run[figure] for run in runs):,.1f}"
            if name != first:
                over = ratios(figures, name, figure)
                cell += f" (x{statistics.median(over):.2f}, {min(over):.2f} to {max(over):.2f})"
            cells.append(cell)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
