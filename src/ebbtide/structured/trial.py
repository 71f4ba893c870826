"""A process in which users' grammars are compiled for the first time.

A compiler cannot be interrupted, and a few lines can make it take minutes, gigabytes or its whole
stack. So each trial is a fork, which the system ends when it passes its allowance. Questions and
answers are lines of JSON. The first line describes the vocabulary.
"""

import json
import os
import random
import re
import resource
import select
import signal
import sys
import time
from typing import Any

import llguidance

from ebbtide.structured.lark import to_lark
from ebbtide.structured.llguidance import matcher_tokenizer, new_matcher
from ebbtide.structured.schema.rewrite import FOLLOWS, Hints, JsonStyle

_MOST_MESSAGE_CHARACTERS = 300
_MOST_LEXER_STATES = 250_000
_WALKS, _WALK_BYTES, _WALK_SECONDS = 16, 48, 0.02
_SOURCE_LINE = re.compile(r"\s*(\d* \||\^+$)")  # an excerpt, or the marks under it


def main(idle_seconds: float) -> None:
    os.nice(5)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    questions = sys.stdin.buffer
    tokenizer = _stand_in_tokenizer(**json.loads(questions.readline()))
    while line := questions.readline():
        sys.stdout.buffer.write(_answer_in_a_fork(tokenizer, json.loads(line)) + b"\n")
        sys.stdout.flush()
        if not select.select([questions], [], [], idle_seconds)[0]:
            break


def _stand_in_tokenizer(size: int, special: list[tuple[int, str]], end: int) -> Any:
    """The model's special tokens, which a grammar may name, and single bytes for all the text."""
    tokens = [b""] * size + [bytes([byte]) for byte in range(256)]
    for token_id, spelling in special:
        tokens[token_id] = spelling.encode()
    return matcher_tokenizer(tokens, [token_id for token_id, _ in special], end, slices=[])


def _answer_in_a_fork(tokenizer: Any, question: dict[str, Any]) -> bytes:
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            _limit(question["seconds"], question["num_bytes"])
            with open(writing, "w") as answer:
                json.dump(_try(tokenizer, question), answer)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, "rb") as pipe:
        written = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == 0:
        return written
    if -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        sys.exit(1)  # that says nothing of the grammar, so a new process is asked
    return json.dumps({"ran_out_of": "time" if status == -signal.SIGPROF else "memory"}).encode()


def _limit(seconds: float, num_bytes: int) -> None:
    """The time is the CPU's, so a busy machine refuses nothing that an idle one takes."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    most = _memory()[0] + num_bytes
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    # A thread has at least twice this, so what passes here cannot overflow there.
    resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, 1 << 20))


def _memory() -> tuple[int, int]:
    """Bytes of addresses, and resident bytes that are no file's."""
    with open("/proc/self/statm") as statm:
        size, resident, shared = map(int, statm.read().split()[:3])
    return size * resource.getpagesize(), (resident - shared) * resource.getpagesize()


def _try(tokenizer: llguidance.LLTokenizer, question: dict[str, Any]) -> dict[str, Any]:
    before = _memory()[1]
    hints = Hints(question.get("hints", Hints.ALL))
    try:
        lark = to_lark(question["kind"], question["text"], JsonStyle(*question["style"]), hints)
        matcher = new_matcher(tokenizer, lark, _MOST_LEXER_STATES)
    except ValueError as error:
        return {"error": _one_line(str(error))}
    except RecursionError:
        return {"error": "it is nested too deeply"}
    if not matcher.is_error():
        matcher.compute_bitmask()
    if matcher.is_error():
        return {"error": _one_line(matcher.get_error())}
    num_bytes = max(0, _memory()[1] - before)
    is_by_hand = question["kind"] == "grammar" and FOLLOWS not in question["text"]  # not for tools
    if is_by_hand and (text := _dead_end(tokenizer, matcher)) is not None:
        return {"error": f"it lets a text begin with {text!r}, which nothing can follow"}
    return {"lark": lark, "num_bytes": num_bytes}


def _dead_end(tokenizer: llguidance.LLTokenizer, start: llguidance.LLMatcher) -> str | None:
    """Looks for one by short random walks. llguidance itself finds only those of schemas."""
    choose = random.Random(0).choice
    until = time.process_time() + _WALK_SECONDS
    first_byte = tokenizer.vocab_size - 256
    for _ in range(_WALKS):
        matcher, text = start.deep_copy(), bytearray()
        while len(text) < _WALK_BYTES and time.process_time() < until:
            bits = int.from_bytes(matcher.compute_bitmask(), "little") >> first_byte
            if matcher.get_error().startswith("NoExtension"):
                return text.decode(errors="replace")
            if not (allowed := [byte for byte in range(256) if bits >> byte & 1]):
                break
            text.append(choose(allowed))
            matcher.consume_token(first_byte + text[-1])
    return None


def _one_line(error: str) -> str:
    if error.startswith("NoExtension"):
        return "no text can match it"
    lines = [line for line in error.splitlines() if not _SOURCE_LINE.match(line)]
    message = " ".join(" ".join(lines).replace("<non-verbose/>", "").split())
    message = re.sub(r"^at 1\(\d+\): (failed to compile JSON schema: )?", "", message)
    return message.partition("; following special")[0][:_MOST_MESSAGE_CHARACTERS].rstrip(".")


if __name__ == "__main__":
    main(float(sys.argv[1]))
