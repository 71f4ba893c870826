"""The input of a batch job. Its bodies go to the server's own checks, which have a target."""

import contextlib
import json

from ebbtide.batch.lines import error_answer
from ebbtide.batch.reader import Input
from ebbtide.types.errors import InvalidRequestError
from fuzz.target import Target, as_seeds

_MOST_LINE_BYTES = 1024
_LINES = as_seeds(
    {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "é"}},
    {"custom_id": "b", "url": "/v1/chat/completions/", "body": {"messages": []}},
    {"custom_id": "c", "url": "/v1/embeddings", "body": {"input": "a"}},
)


@contextlib.contextmanager
def batch_input(folder):
    """Each line that was counted must become a request, or an error line that is JSON."""
    path = folder / "requests.jsonl"

    def parse(data):
        path.write_bytes(data)
        with path.open("rb") as file:
            source = Input(file, path.name, _MOST_LINE_BYTES)
            requests = list(source.requests())
        assert len(requests) == source.num_requests
        faulty = [request for request in requests if request.fault]
        for request in faulty:
            json.loads(error_answer(request, 0, request.fault).line)
        if faulty:
            raise InvalidRequestError(f"{len(faulty)} lines are faulty")

    text = b"\r\n\r\n".join(_LINES).decode()
    seeds = [*_LINES, text.encode("utf-8-sig"), text.encode("utf-16")]
    yield Target(parse, seeds, ["batch/lines.py"])
