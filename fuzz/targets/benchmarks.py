"""What the benchmarks read: data sets, traces, and a server's replies."""

import contextlib
import json
import math

from ebbtide.bench.data import datasets, traces
from ebbtide.bench.data.words import Words
from ebbtide.bench.serve import summary
from ebbtide.bench.serve.http_client import RequestFailedError, Response
from ebbtide.bench.serve.load import LoadResult
from ebbtide.bench.serve.replies import RequestResult, read_reply
from fuzz.target import NotAnInputError, Target, as_seeds

_TURNS = [{"from": "human", "value": "Name a fruit, or two."}, {"from": "gpt", "value": "Fig " * 5}]
_ENTRY = {"timestamp": 10, "input_length": 600, "output_length": "1,500", "hash_ids": [0, "1"]}
_TABLES = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68,374,44\n2023-11-16T19:00Z,3,4",
    '\ufeffA title\r\n\r\ntime;input_tokens;output tokens\r\n0,5;1.313;2\r\n1e1;"1 200";7,0\r\n',
    "time\tprompt_tokens\tcompletion_tokens\n16/11/2023 6:15 PM +01\t1\t2\n1 Dec 23 1:02\t1\t2\n",
)
_USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 0}}
_CHUNKS = [
    {"choices": [{"delta": {"role": "assistant"}}]},
    {"choices": [{"delta": {"content": "A"}, "finish_reason": None}]},
    {"choices": [{"text": "b", "finish_reason": "length"}]},
    {"choices": [], "usage": _USAGE},
]


@contextlib.contextmanager
def json_data(folder):
    path, words = folder / "data.json", Words()

    def parse(data):
        path.write_bytes(data)
        if b"hash" in data:
            _replay(words, traces.read_mooncake_trace(path))
        elif b"turns" in data:
            datasets.mt_bench_requests(words, path, None, 8)
        else:
            datasets.sharegpt_requests(words, path, 2)

    seeds = as_seeds([{"conversations": _TURNS}], {"turns": ["One?", "Two?"]}, [_ENTRY, _ENTRY])
    yield Target(parse, [*seeds, b"\r\n".join(as_seeds(_ENTRY, _ENTRY))], ["bench/data/*.py"])


@contextlib.contextmanager
def csv_trace(folder):
    path, words = folder / "trace.csv", Words()

    def parse(data):
        path.write_bytes(data)
        _replay(words, traces.read_azure_trace(path))

    yield Target(parse, [table.encode() for table in _TABLES], ["bench/data/traces.py"])


def _replay(words, entries):
    assert all(0 <= entry.arrival < math.inf for entry in entries), entries[:3]
    # Long prompts are allowed, and take their time to make.
    datasets.trace_requests(words, [entry for entry in entries if entry.input_len < 10_000])


@contextlib.contextmanager
def event_stream(folder):
    """A JSON list stands for a stream of those events. However it is cut, it must read the same."""

    def parse(data):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(chunks := json.loads(data), list):
                data = _framed(chunks)
        if not data:
            raise NotAnInputError("there is no body")
        size = max(1 + len(data) % 7, len(data) // 200)
        pieces = [data[start : start + size] for start in range(0, len(data), size)]
        cut, whole = _read(pieces, 200, streamed=True), _read([data], 200, streamed=True)
        assert (cut.error, cut.text) == (whole.error, whole.text)
        outcomes = [cut, _read(pieces, 200, streamed=False), _read(pieces, 400, streamed=False)]
        figures = summary.summarize(LoadResult(1.0, outcomes))
        summary.report(figures, list(summary.LATENCIES)).encode()
        json.dumps(figures, allow_nan=False)
        if all(outcome.error for outcome in outcomes):
            raise RequestFailedError(cut.error)

    whole_reply = {"choices": [{"message": {"content": "A"}}], "usage": _USAGE}
    with_comment = b": ping\n\n" + _framed(_CHUNKS)
    seeds = [*as_seeds(_CHUNKS, whole_reply), with_comment, with_comment.replace(b"\n", b"\r\n")]
    yield Target(parse, seeds, ["bench/serve/replies.py"])


def _framed(chunks):
    return b"".join(b"data: %b\n\n" % event for event in (*as_seeds(*chunks), b"[DONE]"))


def _read(pieces, status, streamed):
    timed = [(index / 1000, piece) for index, piece in enumerate(pieces, start=1)]
    outcome = RequestResult(start=0.0, prompt_tokens=1)
    read_reply(Response(status, timed, ended=timed[-1][0]), 0.0, streamed, outcome)
    return outcome
