"""The requests of a benchmark: random, from ShareGPT or MT-Bench files, or from a trace."""

import dataclasses
import itertools
import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ebbtide.bench.data.files import DataFileError, fold, read_records
from ebbtide.bench.data.traces import TOKENS_PER_HASH, TraceEntry
from ebbtide.bench.data.words import Words
from ebbtide.types.errors import SettingsError

logger = logging.getLogger(__name__)

# Prompts are made before the clock starts and held in memory, at about 6 bytes a token.
MAX_TOTAL_PROMPT_TOKENS = 500_000_000

# vLLM's benchmarks keep the same ShareGPT conversations, so results can be compared.
SHAREGPT_MIN_TOKENS = 4
SHAREGPT_MAX_PROMPT_TOKENS = 1024
SHAREGPT_MAX_TOTAL_TOKENS = 2048

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class SampleRequest:
    """One prompt, or with `follow_ups` a conversation whose turns are sent one after another."""

    prompt: str
    prompt_len: int  # tokens, with the system prompt and without a chat template
    output_len: int  # tokens to ask for, in each turn
    arrival: float = 0.0  # seconds after the start
    system: str | None = None
    follow_ups: tuple[str, ...] = ()


def random_requests(
    words: Words,
    count: int,
    input_len: int,
    output_len: int,
    prefix_len: int = 0,
    range_ratio: float = 0.0,
    seed: int = 0,
) -> list[SampleRequest]:
    """Prompts of random words after a shared prefix, with lengths within ±`range_ratio`."""
    check_total_tokens(count * (prefix_len + math.ceil(input_len * (1 + range_ratio))))
    random = np.random.default_rng(seed)
    prefix = words.draw(random, prefix_len)
    input_lens = draw_lengths(random, count, input_len, range_ratio)
    output_lens = draw_lengths(random, count, output_len, range_ratio)
    requests = []
    for own_len, wanted in zip(input_lens, output_lens, strict=True):
        prompt = prefix + words.draw(random, max(1, own_len - words.added_tokens))
        requests.append(SampleRequest(" ".join(prompt), len(prompt) + words.added_tokens, wanted))
    return requests


def sharegpt_requests(
    words: Words,
    path: Path,
    count: int,
    output_len: int | None = None,
    seed: int = 0,
    may_repeat: bool = True,
) -> list[SampleRequest]:
    """Each conversation's first question, asking for as many tokens as its answer had."""
    exchanges = list(_first_exchanges(path))
    if not exchanges:
        raise DataFileError(path, 'no turn from "human" or "user" is followed by an answer')
    requests: list[SampleRequest] = []
    for index in np.random.default_rng(seed).permutation(len(exchanges)):
        question, answer = exchanges[index]
        prompt_len = words.count(question) + words.added_tokens
        wanted = output_len or words.count(answer)
        fits = (
            SHAREGPT_MIN_TOKENS <= prompt_len <= SHAREGPT_MAX_PROMPT_TOKENS
            and (output_len is not None or wanted >= SHAREGPT_MIN_TOKENS)
            and prompt_len + wanted <= SHAREGPT_MAX_TOTAL_TOKENS
        )
        if fits:
            requests.append(SampleRequest(question, prompt_len, wanted))
        if len(requests) == count:
            break
    if not requests:
        raise DataFileError(
            path,
            f"no conversation has a question of {SHAREGPT_MIN_TOKENS} to "
            f"{SHAREGPT_MAX_PROMPT_TOKENS:,} tokens that is within "
            f"{SHAREGPT_MAX_TOTAL_TOKENS:,} tokens with its answer",
        )
    return _repeat_to(count, requests, path) if may_repeat else requests


def mt_bench_requests(
    words: Words, path: Path, count: int | None, output_len: int, system_prompt_len: int = 0
) -> list[SampleRequest]:
    """A conversation for each question, in the file's order. With no `count`, all of them."""
    system = words.system_prompt(system_prompt_len) if system_prompt_len else None
    requests = []
    for line, record in read_records(path):
        turns = record.get("turns")
        if not (isinstance(turns, list) and turns and all(_is_text(turn) for turn in turns)):
            raise DataFileError(path, 'expected MT-Bench\'s "turns", a list of questions', line)
        prompt_len = system_prompt_len + words.count(turns[0]) + words.added_tokens
        follow_ups = tuple(turns[1:])
        requests.append(SampleRequest(turns[0], prompt_len, output_len, 0.0, system, follow_ups))
    return _repeat_to(count or len(requests), requests, path)


def trace_requests(
    words: Words,
    entries: Sequence[TraceEntry],
    time_scale: float = 1.0,
    input_scale: float = 1.0,
    output_scale: float = 1.0,
    seed: int = 0,
) -> list[SampleRequest]:
    """Multiplies a trace's times and lengths. Prompts share text where the trace's hashes agree."""
    check_total_tokens(sum(entry.input_len for entry in entries) * input_scale)
    random = np.random.default_rng(seed)
    blocks: dict[tuple[int, int], list[str]] = {}
    requests = []
    for entry in entries:
        length = max(1, round(entry.input_len * input_scale) - words.added_tokens)
        prompt: list[str] = []
        for position, hash_id in enumerate(entry.hash_ids):
            if len(prompt) >= length:
                break
            if (position, hash_id) not in blocks:
                # Ends are rounded, not sizes, so that scaling keeps the share of reused tokens.
                end = round((position + 1) * TOKENS_PER_HASH * input_scale)
                blocks[position, hash_id] = words.draw(random, end - len(prompt))
            prompt += blocks[position, hash_id]
        prompt += words.draw(random, max(0, length - len(prompt)))
        output_len = max(1, round(entry.output_len * output_scale))
        text, arrival = " ".join(prompt[:length]), entry.arrival * time_scale
        requests.append(SampleRequest(text, length + words.added_tokens, output_len, arrival))
    return requests


def with_arrivals(
    requests: Sequence[SampleRequest], rate: float, burstiness: float = 1.0, seed: int = 0
) -> list[SampleRequest]:
    """Spaces requests at `rate` a second, by gaps from a gamma distribution of that shape.

    A `burstiness` of 1 is a Poisson process, less is burstier, and infinity is evenly spaced.
    """
    if math.isinf(rate) or math.isinf(burstiness) or len(requests) < 2:
        arrivals = np.arange(len(requests)) / rate
    else:
        gaps = np.random.default_rng(seed).gamma(burstiness, size=len(requests) - 1)
        gaps = np.maximum(gaps, np.finfo(np.float32).tiny)
        # The mean gap is made exact, so that the offered load does not change with the seed.
        arrivals = np.concatenate([[0.0], np.cumsum(gaps / gaps.mean())]) / rate
    return [
        dataclasses.replace(request, arrival=arrival)
        for request, arrival in zip(requests, arrivals.tolist(), strict=True)
    ]


def draw_lengths(random: np.random.Generator, count: int, mean: int, ratio: float) -> list[int]:
    shortest = max(1, math.floor(mean * (1 - ratio)))
    longest = math.ceil(mean * (1 + ratio))
    return list(random.integers(shortest, longest, count, endpoint=True).tolist())


def check_total_tokens(total: float) -> None:
    if total > MAX_TOTAL_PROMPT_TOKENS:
        raise SettingsError(
            f"the prompts come to {total:,.0f} tokens; a benchmark holds at most "
            f"{MAX_TOTAL_PROMPT_TOKENS:,}. Use fewer or shorter prompts."
        )


def _repeat_to(count: int, requests: list[SampleRequest], path: Path) -> list[SampleRequest]:
    if count > len(requests):
        logger.warning(
            f"{path} has {len(requests)} usable conversations, so they are repeated to make "
            f"{count}; the repeats can hit the prefix cache"
        )
    return list(itertools.islice(itertools.cycle(requests), count))


def _first_exchanges(path: Path) -> Iterator[tuple[str, str]]:
    for line, record in read_records(path):
        turns = record.get("conversations", record.get("messages"))
        if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
            raise DataFileError(path, 'expected ShareGPT\'s "conversations", a list of turns', line)
        spoken = (_speaker_and_text(turn) for turn in turns)
        for (speaker, question), (_, answer) in itertools.pairwise(spoken):
            if speaker in ("human", "user") and _is_text(question) and _is_text(answer):
                yield question, answer
                break


def _speaker_and_text(turn: dict[str, Any]) -> tuple[str, Any]:
    fields = {fold(key): value for key, value in turn.items()}
    speaker = fields.get("from", fields.get("role", "human"))
    return fold(str(speaker)), fields.get("value", fields.get("content"))


def _is_text(value: object) -> bool:
    """A lone surrogate, which JSON can spell, is not text that a tokenizer takes."""
    return isinstance(value, str) and bool(value.strip()) and not _SURROGATE.search(value)
