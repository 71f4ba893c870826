"""Joins each query with its document into one input for a cross-encoder."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from ebbtide.serving.pooling.packing import NO_FRAME, Packer
from ebbtide.tokenizer.batches import EncodedText, PairFrame

_NO_PAIR_FRAME = PairFrame([], [], [], [], [], [], 0, 1)
_WITH_QUERY = " with its query"


class PairPacker:
    """One query serves all the documents. A limit of 0 is none.

    With `most_per_document`, a document is also cut to what fits beside its query.
    """

    def __init__(
        self,
        packer: Packer,
        queries: Sequence[str],
        documents: Sequence[str],
        most_per_query: int,
        most_per_document: int,
    ) -> None:
        self._packer = packer
        self._queries = queries
        self._documents = documents
        self._most_per_query = most_per_query
        self._most_per_document = most_per_document

    def add_as_tokens(self, prompt: str, add_special_tokens: bool, has_types: bool) -> None:
        """As the tokenizer encodes two texts."""
        packer = self._packer
        frame = packer.tokenizer.batches.pair_frame if add_special_tokens else _NO_PAIR_FRAME
        num_fixed = len(frame.before) + len(frame.between) + len(frame.after)
        queries = self._for_each_document(packer.encode(prompt + each for each in self._queries))
        for (query, query_length), (document, length) in zip(
            queries, packer.encode(self._documents), strict=False
        ):
            query_length = min(query_length, self._most_per_query or query_length)
            length = min(length, self._most_per_document or length)
            if num_fixed + query_length + length > packer.most:
                query_length, length = self._lengths_that_fit(query_length, length, num_fixed)
            token_ids = frame.before + packer.cut(query, query_length) + frame.between
            token_ids += packer.cut(document, length) + frame.after
            types = None
            if has_types:
                types = frame.before_types + [frame.first_type] * query_length + frame.between_types
                types += [frame.second_type] * length + frame.after_types
            packer.append(token_ids, types)

    def add_as_text(self, join: Callable[[str, str], str], add_special_tokens: bool) -> None:
        """A cut spares what `join` puts round the pair: a decoder is read at its last token."""
        packer = self._packer
        frame = packer.tokenizer.batches.frame if add_special_tokens else NO_FRAME
        num_fixed = len(frame.before) + len(frame.after)
        is_asked_to_cut = packer.may_cut
        packer.may_cut = is_asked_to_cut or bool(self._most_per_document)
        ends = packer.ends_of(lambda text: join(text, text))
        queries = list(self._shortened(self._queries, self._most_per_query))
        queries *= len(self._documents) // len(queries)
        joined = map(join, queries, self._shortened(self._documents, self._most_per_document))
        for query, encoded in zip(queries, packer.encode(joined), strict=True):
            whole = num_fixed + encoded[1]
            if whole > packer.most and not is_asked_to_cut:
                without_document = num_fixed + len(packer.encode_one(join(query, "")))
                if not self._most_per_document or without_document >= packer.most:
                    raise packer.too_long(whole, _WITH_QUERY)
            packer.add(encoded, frame, ends)

    def _for_each_document(self, queries: Iterator[EncodedText]) -> Iterator[EncodedText]:
        if len(self._queries) == len(self._documents):
            yield from queries
            return
        for query in itertools.repeat(next(queries), len(self._documents)):
            self._packer.counted(self._queries[0])
            yield query

    def _lengths_that_fit(self, query: int, document: int, num_fixed: int) -> tuple[int, int]:
        packer = self._packer
        if not packer.may_cut:
            if self._most_per_document and num_fixed + query < packer.most:
                return query, packer.most - num_fixed - query
            raise packer.too_long(num_fixed + query + document, _WITH_QUERY)
        # The longer is cut first, as by transformers' "longest_first".
        room = packer.room_beside(num_fixed)
        shorter = min(query, document, room // 2)
        return (room - shorter, shorter) if query > document else (shorter, room - shorter)

    def _shortened(self, texts: Sequence[str], most: int) -> Iterable[str]:
        if not most:
            return texts
        packer = self._packer
        return (
            text if length <= most else packer.tokenizer.decode(packer.cut(token_ids, most))
            for text, (token_ids, length) in zip(texts, packer.encode(texts), strict=True)
        )
