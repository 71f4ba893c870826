"""Runs the standard workloads on Ebbtide, llama.cpp and OpenVINO GenAI in turn, and prints a table.

    python benchmarks/compare.py single:5 decode long chat --mt-bench question.jsonl
    python benchmarks/compare.py --format int4

The first run installs the other engines in --cache-dir and converts the model for them.
"""

import argparse
import contextlib
import dataclasses
import functools
import os
import re
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from peers.driver import Job, Report, Setup
from peers.install import Peers
from peers.process import DriverError, DriverProcess

from ebbtide import EbbtideError
from ebbtide.bench import options
from ebbtide.bench.data import datasets
from ebbtide.bench.data.words import Words
from ebbtide.bench.offline import workloads
from ebbtide.bench.offline.limits import measure_limits
from ebbtide.bench.offline.roofline import ModelCost, model_cost, roofline_seconds
from ebbtide.bench.report import results
from ebbtide.config.model import ModelSettings
from ebbtide.io.output_files import Sources
from ebbtide.models.build import build_model
from ebbtide.platform.system import default_num_threads
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.weights.files import locate_model
from ebbtide.weights.read_files import files_of_model

ENGINES = {"ebbtide": "Ebbtide", "llama.cpp": "llama.cpp", "openvino": "OpenVINO GenAI"}
WARM_UP_TOKENS = 4
MOST_IDLE_CPU = 0.02  # of a core, for all the drivers that wait while one is timed


@dataclass(frozen=True)
class Format:
    """A width of the weights, as each engine has it."""

    title: str
    gguf: str | None  # None: as --gguf-type says
    openvino: str | None  # None: only Ebbtide and llama.cpp run, both on the GGUF file
    quantization: str | None = None


FORMATS = {
    "bf16": Format("16-bit weights", None, "fp16"),
    "int8": Format("8-bit weights", "Q8_0", "int8", "int8"),
    "int4": Format("4-bit weights", "Q4_0", "int4", "int4"),
    **{name: Format(f"a {name} file", name, None) for name in ("Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M")},
}


@dataclass
class Case:
    """A workload, and what has been measured of it."""

    name: str
    repeats: int
    make_job: Callable[[], Job]  # a new one each time, so that no cache helps
    shape: workloads.Workload | None  # None for chat, which has no formula for its limit
    seconds: dict[str, list[float]] = field(default_factory=dict)
    first_token_seconds: dict[str, list[float]] = field(default_factory=dict)
    limits: list[dict[str, float]] = field(default_factory=list)
    # The share of its first tokens on which each engine agrees with the first engine.
    agreement: dict[str, list[float]] = field(default_factory=dict)
    idle_cpu: list[float] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)


class Comparison:
    def __init__(self, args: argparse.Namespace, sources: Sources) -> None:
        self._sources = sources
        self._has_run = False  # until then, an earlier result is worth more than this one
        self._args = args
        self._format = FORMATS[args.format]
        self._peers = Peers(args.cache_dir)
        files = locate_model(ModelSettings(model=args.model), with_weights=True)
        self._folder = files.folder
        self._tokenizer = Tokenizer(files.folder)
        self._random = np.random.default_rng(0)
        self._descriptions: dict[str, str] = {}
        self.cases = [self._case(text) for text in args.workloads]
        self._starters = {engine: self._prepare(engine) for engine in args.engines}
        settings = ModelSettings(model=str(self._own_model()))
        model = build_model(locate_model(settings, with_weights=True), settings)
        self._cost: ModelCost = model_cost(model, self._format.quantization)

    def measure(self, case: Case) -> None:
        with contextlib.ExitStack() as stack:
            drivers = self._start_drivers(case, stack)
            for repeat in range(case.repeats):
                self._measure_limit(case)
                job = case.make_job()
                names = list(drivers)
                turn = repeat % max(1, len(names))  # each engine takes each place in the order
                reports = {}
                for engine in names[turn:] + names[:turn]:
                    try:
                        reports[engine] = self._time(case, engine, drivers, job)
                        self._has_run = True
                    except DriverError as error:
                        self._fail(case, engine, error)
                        drivers.pop(engine).close()
                    self._save()
                _note_agreement(case, [(name, reports[name]) for name in drivers])
            self._measure_limit(case)
            self._save()

    def _case(self, text: str) -> Case:
        name, _, repeats = text.partition(":")
        count = int(repeats or self._args.repeats)
        if name == "chat":
            if self._args.mt_bench is None:
                sys.exit("chat needs --mt-bench, MT-Bench's question.jsonl")
            self._chat_job()  # a bad file should stop the run now, not an hour in
            return Case(name, count, self._chat_job, None)
        shape = workloads.WORKLOADS.get(name) or workloads.Workload(*map(int, name.split("x")))
        return Case(name, count, functools.partial(self._random_job, shape), shape)

    def _random_job(self, shape: workloads.Workload) -> Job:
        size = (shape.requests, 1, shape.input_len)
        tokens = self._random.integers(len(self._tokenizer), size=size)
        return Job(tokens.tolist(), shape.output_len, shape.requests)

    def _chat_job(self) -> Job:
        args, words = self._args, Words(self._tokenizer)
        # Its first words are new, so that nothing cached in an earlier repeat matches.
        opening = " ".join(words.draw(self._random, 4))
        system = f"{opening} {words.system_prompt(workloads.CHAT_SYSTEM_PROMPT_LEN - 4)}"
        requests = datasets.mt_bench_requests(
            words, args.mt_bench, args.chat_conversations, args.chat_output_len
        )
        conversations = [self._turns(system, request) for request in requests]
        return Job(conversations, args.chat_output_len, workloads.CHAT_CONCURRENCY)

    def _turns(self, system: str, request: datasets.SampleRequest) -> list[list[int]]:
        """The chat template's tokens before the first answer, and between the answers."""
        marker = "ANSWER-GOES-HERE"
        messages = [{"role": "system", "content": system}]
        for question in (request.prompt, *request.follow_ups):
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": marker})
        text = self._tokenizer.apply_chat_template(
            messages[:-1], add_generation_prompt=True, tokenize=False
        )
        encode = self._tokenizer.encode
        return [encode(part, add_special_tokens=False) for part in text.split(marker)]

    def _gguf_file(self) -> Path:
        file_type = self._format.gguf or self._args.gguf_type
        return self._peers.gguf(self._folder, self._args.model, file_type)

    def _own_model(self) -> Path:
        return self._folder if self._format.openvino else self._gguf_file()

    def _prepare(self, engine: str) -> tuple[Callable[[Setup], DriverProcess], Path]:
        """Installs what is missing. Returns how to start the engine's driver, and its model."""
        peers = self._peers
        if engine == "ebbtide":
            start = (Path(sys.executable), "drive_ebbtide.py", dict(os.environ))
            model = self._own_model()
        elif engine == "llama.cpp":
            start = (peers.python("llamacpp"), "drive_llama_cpp.py", peers.environment())
            model = self._gguf_file()
        else:
            start = (peers.python("openvino"), "drive_openvino.py", peers.environment())
            model = peers.openvino_model(self._folder, self._args.model, self._format.openvino)
        return functools.partial(DriverProcess, *start), model

    def _start_drivers(self, case: Case, stack: contextlib.ExitStack) -> dict[str, DriverProcess]:
        job = case.make_job()
        context = max(
            sum(map(len, turns)) + len(turns) * job.output_len for turns in job.conversations
        )
        warm_up = workloads.Workload(job.concurrency, WARM_UP_TOKENS, WARM_UP_TOKENS)
        drivers = {}
        for engine, (start, model) in self._starters.items():
            setup = Setup(
                model=str(model),
                threads=self._args.threads,
                concurrency=job.concurrency,
                context=context + 2 * WARM_UP_TOKENS,
                shared_prefixes=case.shape is None,
                quantization=self._format.quantization,
            )
            try:
                driver = stack.enter_context(contextlib.closing(start(setup)))
                driver.run(self._random_job(warm_up))
            except DriverError as error:
                self._fail(case, engine, error)
            else:
                drivers[engine] = driver
                self._descriptions[engine] = driver.description
        return drivers

    def _time(self, case: Case, engine: str, drivers: dict[str, DriverProcess], job: Job) -> Report:
        idle = [driver for name, driver in drivers.items() if name != engine]
        before = sum(driver.cpu_seconds() for driver in idle)
        report = drivers[engine].run(job)
        idle_cpu = (sum(driver.cpu_seconds() for driver in idle) - before) / report.seconds
        case.idle_cpu.append(idle_cpu)
        case.seconds.setdefault(engine, []).append(report.seconds)
        if case.shape is None:
            case.first_token_seconds.setdefault(engine, []).extend(report.first_token_seconds)
        warning = f" (idle drivers used {idle_cpu:.0%} of a core)" * (idle_cpu > MOST_IDLE_CPU)
        print(f"{case.name}: {ENGINES[engine]} {report.seconds:.2f} s{warning}", file=sys.stderr)
        return report

    def _measure_limit(self, case: Case) -> None:
        if case.shape is None:
            return
        limits = measure_limits(self._args.threads)
        lengths = [(case.shape.input_len, case.shape.output_len)] * case.shape.requests
        rates = (limits.bandwidth, limits.flops)
        least = roofline_seconds(self._cost, lengths, *rates, 1, limits.int8_ops, limits.int4_ops)
        case.limits.append({**dataclasses.asdict(limits), "seconds": least})

    def _fail(self, case: Case, engine: str, error: DriverError) -> None:
        case.failures[engine] = str(error)
        print(f"{case.name}: {ENGINES[engine]} failed: {error}", file=sys.stderr)

    def _save(self) -> None:
        if self._args.output_json is None or not self._has_run:
            return
        fields = [item.name for item in dataclasses.fields(Case) if item.name != "make_job"]
        result = {
            "model_id": self._args.model,
            "threads": self._args.threads,
            "engines": self._descriptions,
            "format": self._args.format,
            "weight_bytes": self._cost.weight_bytes,
            "gguf_type": self._format.gguf or self._args.gguf_type,
            "chat_conversations": self._args.chat_conversations,
            "chat_output_len": self._args.chat_output_len,
            "workloads": [{name: getattr(case, name) for name in fields} for case in self.cases],
        }
        results.write_result(self._args.output_json, "compare", result, self._sources)

    def table(self) -> str:
        rows = [["engine", *(case.name for case in self.cases)], ["---"] * (len(self.cases) + 1)]
        for engine in self._args.engines:
            rows.append([ENGINES[engine], *(_cell(case, engine) for case in self.cases)])
        limits = [f"{_least(case):.2f}" if case.limits else "" for case in self.cases]
        rows.append(["the limit", *limits])
        lines = [
            f"{self._args.model}, {self._format.title}, {self._args.threads} threads of "
            f"{results.cpu_name()}. Median seconds, with the share of the limit.\n",
            *(f"| {' | '.join(row)} |" for row in rows),
            "",
            *self._descriptions.values(),
        ]
        if measured := [limit for case in self.cases for limit in case.limits]:
            bandwidths = [limit["bandwidth"] / 1e9 for limit in measured]
            rates = [limit["flops"] / 1e9 for limit in measured]
            int8_rates = [limit["int8_ops"] / 1e9 for limit in measured]
            lines.append(
                f"Limits: {_spread(bandwidths)} GB/s, {_spread(rates)} GFLOP/s, "
                f"{_spread(int8_rates)} Gop/s in 8 bits; "
                f"{self._cost.weight_bytes / 1e6:.0f} MB of weights a step"
            )
        for case in self.cases:
            for engine, shares in case.agreement.items():
                share = statistics.mean(shares)
                lines.append(
                    f"{case.name}: {share:.0%} of {engine}'s first tokens match the top row's"
                )
        return "\n".join(lines)


def _note_agreement(case: Case, reports: list[tuple[str, Report]]) -> None:
    """Rounding changes a few tokens. A driver that fed its engine wrongly would change most."""
    firsts = {name: [answers[0][0] for answers in report.answers] for name, report in reports}
    for name, _ in reports[1:]:
        same = np.equal(firsts[name], firsts[reports[0][0]])
        case.agreement.setdefault(name, []).append(float(same.mean()))


def _least(case: Case) -> float:
    return statistics.median(limit["seconds"] for limit in case.limits)


def _cell(case: Case, engine: str) -> str:
    if engine in case.failures or engine not in case.seconds:
        return "failed" if engine in case.failures else "not run"
    seconds = statistics.median(case.seconds[engine])
    if case.shape is None:
        first_token = statistics.median(case.first_token_seconds[engine])
        return f"{seconds:.2f} (first token {first_token:.2f})"
    return f"{seconds:.2f} ({_least(case) / seconds:.0%})"


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def _workload(text: str) -> str:
    names, number = "|".join([*workloads.WORKLOADS, "chat"]), r"[1-9]\d*"
    if not re.fullmatch(rf"({names}|{number}x{number}x{number})(:{number})?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not {names} or like 4x128x64[:REPEATS]")
    return text


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        type=_workload,
        help="single, decode, long, chat or REQUESTSxPROMPTxOUTPUT, each with an optional :REPEATS "
        "(default: the first three, and chat with --mt-bench)",
    )
    add("--repeats", type=options.count, default=3)
    add("--engines", nargs="+", choices=ENGINES, help="(default: all that have the format)")
    add(
        "--format",
        choices=FORMATS,
        default="bf16",
        help="a width for all engines, or a GGUF file for Ebbtide and llama.cpp to share",
    )
    add("--model", default=workloads.STANDARD_MODEL)
    add("--threads", type=options.count, default=default_num_threads())
    add("--gguf-type", choices=("f16", "bf16"), default="f16", help="f16 is faster with AVX2")
    add("--mt-bench", type=options.path, metavar="FILE", help="MT-Bench's questions, for chat")
    add("--chat-conversations", type=options.count, metavar="N", help="(default: all)")
    add("--chat-output-len", type=options.count, default=workloads.CHAT_OUTPUT_LEN, metavar="N")
    add("--cache-dir", type=options.path, default="~/.cache/ebbtide-peers", metavar="DIR")
    add("--output-json", type=options.path, metavar="FILE", help="rewritten after every run")
    args = parser.parse_args()
    args.workloads = args.workloads or [*workloads.WORKLOADS, *["chat"] * bool(args.mt_bench)]
    able = [name for name in ENGINES if name != "openvino" or FORMATS[args.format].openvino]
    args.engines = args.engines or able
    if not set(args.engines) <= set(able):
        parser.error(f"--format {args.format} is for {' and '.join(able)}")
    return args


def main() -> int:
    args = read_arguments()
    sources = results.check_outputs([args.output_json], [args.mt_bench], files_of_model(args.model))
    comparison = Comparison(args, sources)
    try:
        for case in comparison.cases:
            comparison.measure(case)
    finally:
        print(comparison.table())
    return int(any(case.failures for case in comparison.cases))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except EbbtideError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
