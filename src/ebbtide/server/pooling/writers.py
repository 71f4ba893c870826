"""Writes a finished call's rows as a route's reply. Rows are read as the reply goes out."""

import json
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from ebbtide.server.json_pieces import lazy_json, lazy_list, lazy_parts, lazy_text
from ebbtide.server.pooling import replies
from ebbtide.server.pooling.encodings import BinaryFormat, base64_string
from ebbtide.server.pooling.requests import EmbeddingRequest, PoolRequest
from ebbtide.serving.pooling.calls import PoolingCall
from ebbtide.serving.pooling.results import ResultReader, scores_of

_NUMBERS_PER_BATCH = 2048
_SCORES_PER_BATCH = 256
_DOCUMENTS_PER_BATCH = 8


class PoolingWriter(ABC):
    def __init__(self, name: str, call: PoolingCall) -> None:
        self.name = name
        self.call = call
        self.created = int(time.time())

    @abstractmethod
    def reply(self) -> msgspec.Struct: ...

    @property
    def _usage(self) -> replies.PoolingUsage:
        return replies.PoolingUsage(self.call.num_tokens, self.call.num_tokens)

    @property
    def _head(self) -> tuple[str, int, str, replies.PoolingUsage]:
        return self.name, self.created, self.call.model.name, self._usage


class RowsWriter(PoolingWriter):
    """For /v1/embeddings and /pooling."""

    def __init__(self, name: str, call: PoolingCall, request: EmbeddingRequest) -> None:
        super().__init__(name, call)
        [self._state] = call.states
        self._is_embeddings = not isinstance(request, PoolRequest)
        self._format = request.encoding_format or "float"
        self._binary = BinaryFormat(
            request.embed_dtype or "float32", request.endianness or "native"
        )
        self._per_batch = max(_NUMBERS_PER_BATCH // self._state.width, 1)  # rows

    @property
    def is_binary(self) -> bool:
        """Then the reply is `binary_parts` and `binary_headers`."""
        return self._format in ("bytes", "bytes_only")

    def reply(self) -> replies.EmbeddingList | replies.PoolingList:
        values = enumerate(self._values())
        # A matrix is read while it is written, so the next must not be begun before that.
        per_batch = 1 if self._state.is_per_token else self._per_batch
        if self._is_embeddings:
            embeddings = (replies.Embedding(*each) for each in values)
            return replies.EmbeddingList(*self._head, lazy_list(embeddings, per_batch))
        results = (replies.Pooling(*each) for each in values)
        return replies.PoolingList(*self._head, lazy_list(results, per_batch))

    def binary_parts(self) -> Iterator[bytes]:
        state = self._state
        num_rows = state.num_tokens if state.is_per_token else state.num_inputs
        return map(self._binary.encode, ResultReader(state).blocks(num_rows))

    def binary_headers(self) -> dict[str, str]:
        """`metadata` says where each input's result lies in the body."""
        if self._format == "bytes_only":
            return {}
        binary, items, start = self._binary, [], 0
        for index, shape in enumerate(self._state.shapes()):
            end = start + math.prod(shape) * binary.value_bytes
            item = {"embed_dtype": binary.embed_dtype, "endianness": binary.endianness}
            items.append({"index": index, **item, "start": start, "end": end, "shape": shape})
            start = end
        name, created, model, usage = self._head
        metadata = {"id": name, "created": created, "model": model, "data": items}
        metadata["usage"] = msgspec.to_builtins(usage)
        return {"metadata": json.dumps(metadata, separators=(",", ":"))}  # escapes all but ASCII

    def _values(self) -> Iterator[Any]:
        state, encode = self._state, self._binary.encode
        reader = ResultReader(state)
        if state.is_per_token:
            for length in state.lengths.data:
                if self._format == "float":
                    yield lazy_list(reader.rows(length), self._per_batch)
                else:
                    yield lazy_parts(base64_string(map(encode, reader.blocks(length))))
        elif self._format == "float":
            yield from reader.rows(state.num_inputs)
        else:
            for block in reader.blocks(state.num_inputs):
                yield from map(encode, block)  # msgspec writes bytes as base64


class ClassificationWriter(PoolingWriter):
    def reply(self) -> replies.ClassificationList:
        [state], labels = self.call.states, self.call.model.pooling.info.labels

        def classifications() -> Iterator[replies.Classification]:
            for index, probs in enumerate(ResultReader(state).rows(state.num_inputs)):
                label = labels[probs.index(max(probs))] if labels else None
                yield replies.Classification(index, label, probs, len(probs))

        per_batch = min(max(_NUMBERS_PER_BATCH // state.width, 1), _SCORES_PER_BATCH)
        return replies.ClassificationList(*self._head, lazy_list(classifications(), per_batch))


class ScoreWriter(PoolingWriter):
    def reply(self) -> replies.ScoreList:
        scores = enumerate(map(float, scores_of(self.call.states)))
        data = (replies.Score(*each) for each in scores)
        return replies.ScoreList(*self._head, lazy_list(data, _SCORES_PER_BATCH))


class RankingWriter(PoolingWriter):
    """`documents` are those to return: a text, or the JSON of an object as it was sent."""

    def __init__(
        self, name: str, call: PoolingCall, top_n: int | None, documents: Sequence[str | bytes]
    ) -> None:
        super().__init__(name, call)
        self._top_n = top_n
        self._documents = documents

    def reply(self) -> replies.Ranking:
        scores = scores_of(self.call.states)
        order = np.argsort(-scores, kind="stable")[: min(self._top_n or len(scores), len(scores))]
        results = (
            replies.RankedDocument(index, float(scores[index]), self._document(index))
            for index in map(int, order)
        )
        listed = lazy_list(results, _DOCUMENTS_PER_BATCH)
        return replies.Ranking(self.name, self.call.model.name, self._usage, listed)

    def _document(self, index: int) -> Any:
        if not self._documents:
            return msgspec.UNSET
        document = self._documents[index]
        return {"text": lazy_text(document)} if isinstance(document, str) else lazy_json(document)
