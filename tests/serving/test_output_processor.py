"""The detokenizer and the output processor, against decoding the whole text at once."""

import contextlib
from itertools import accumulate

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.request import (
    PROMPT,
    EngineRequest,
    Finished,
    Scores,
    Started,
    StepOutputs,
    Vocabulary,
    score_dtype,
)
from ebbtide.sampling_params import RequestOutputKind, SamplingParams
from ebbtide.serving.memory.spool import Spool, SpoolFolder, spill
from ebbtide.serving.output_processor import OutputProcessor, RequestState
from ebbtide.serving.request_outputs import OutputCollector
from ebbtide.tokenizer.detokenizer import Detokenizer, TokenPieces

TOKENS = [b"<s>", b"a", b"b", b"ab", b"ba ", b"\xc3", b"\xa9", b"\xa9a", b"\xf0\x9f", b"\x98\x80"]
TOKENS += [b"\xff", b"\xed", "é".encode()]
PIECES = TokenPieces(
    Vocabulary(
        b"".join(TOKENS),
        np.array([0, *accumulate(map(len, TOKENS))], np.int32),
        np.arange(len(TOKENS)) == 0,
        np.ones(len(TOKENS), bool),
    ),
    len(TOKENS) + 2,
)
token_lists = st.lists(st.integers(0, len(TOKENS) - 1), max_size=24)
stop_lists = st.lists(st.text("abé😀 <", min_size=1, max_size=4), max_size=3)


def play(token_ids, params):
    """A plain engine: the tokens that it commits, the text's bytes, and how many to trim."""
    data = b""
    for count, token_id in enumerate(token_ids, start=1):
        before = len(data)
        if token_id or not params.skip_special_tokens:
            data += TOKENS[token_id]
        matches = [
            (end, end - len(stop))
            for stop in (text.encode() for text in params.stop)
            for end in range(before + 1, len(data) + 1)
            if data[:end].endswith(stop)
        ]
        if matches and count > params.min_tokens:
            end, start = min(matches)
            cut = end if params.include_stop_str_in_output else start
            return token_ids[:count], data[:cut], len(data) - cut
    return token_ids, data, 0


@settings(max_examples=600)
@given(token_lists, stop_lists, st.booleans(), st.booleans(), st.integers(0, 6), st.randoms())
def test_stream_joins_to_the_whole_text(token_ids, stop, include, skip, min_tokens, random):
    params = SamplingParams(
        stop=stop,
        include_stop_str_in_output=include,
        skip_special_tokens=skip,
        min_tokens=min_tokens,
    )
    committed, data, trim = play(token_ids, params)
    detokenizer = Detokenizer(PIECES, params)
    text = ""
    for token_id in committed:
        if random.random() < 0.8:
            text += detokenizer.take()
        detokenizer.extend([token_id])
    assert text + detokenizer.finish(trim) == data.decode(errors="replace")


@given(st.lists(st.sampled_from([1, 2, 3, 4, 12]), max_size=20), stop_lists)
def test_only_a_possible_stop_is_withheld(token_ids, stop):
    detokenizer = Detokenizer(PIECES, SamplingParams(stop=stop))
    whole = shown = ""
    for token_id in token_ids:
        detokenizer.extend([token_id])
        whole += TOKENS[token_id].decode()
        shown += detokenizer.take()
        prefixes = [one[:size] for one in stop for size in range(len(one))]
        held = max((prefix for prefix in prefixes if whole.endswith(prefix)), key=len, default="")
        assert shown + held == whole


def test_a_character_appears_with_its_last_byte_and_an_unfinished_one_at_the_end():
    detokenizer = Detokenizer(PIECES, SamplingParams())
    deltas = []
    for token_id in (8, 9, len(TOKENS) + 1, 5):
        detokenizer.extend([token_id])
        deltas.append(detokenizer.take())
    assert [*deltas, detokenizer.finish()] == ["", "😀", "", "", "\ufffd"]


def scores_of(choice, token_id, logprob, rank, best):
    record = (token_id, logprob, rank, list(best), list(best.values()))
    return Scores(7, choice, np.array(record, score_dtype(len(best))).tobytes())


def step(rows=(), started=(), finished=(), is_scored=True):
    """`rows` are (choice, token id) of request 7. A token's logprob is -0.1 times its id."""
    scores = [scores_of(*row, -0.1 * row[1], 2, {2: -0.2}) for row in rows if is_scored]
    scores += [scores_of(PROMPT, 3, -1.0, 3, {}) for _ in started]
    choices, token_ids = np.array(rows, np.int32).reshape(-1, 2).T
    request_ids = np.full(len(rows), 7)
    return StepOutputs(
        5.0, list(started), request_ids, choices, token_ids, scores, list(finished), {}
    )


def render(steps, kind, should_take=lambda: True, should_spill=lambda: False, **fields):
    params = SamplingParams(output_kind=kind, **fields)
    state = RequestState(EngineRequest(7, np.array([1, 3]), params), "aab", PIECES)
    collector, processor = OutputCollector("r", state), OutputProcessor()
    processor.add(state)
    taken = []
    with contextlib.closing(Spool(SpoolFolder(None))) as spool:
        for outputs in steps:
            has_news = bool(processor.feed(outputs))
            if should_spill():
                spill(list(state.tapes()), spool)
            if has_news and should_take():
                taken.append(collector.take())
        return [output for output in (*taken, collector.take()) if output is not None]


@given(st.lists(token_lists, min_size=1, max_size=3), stop_lists, st.randoms())
def test_every_output_kind_tells_the_same_story(choices, stop, random):
    fields = {"n": len(choices), "stop": stop, "logprobs": 1, "prompt_logprobs": 0}
    played = [play(token_ids, SamplingParams(**fields)) for token_ids in choices]
    steps = [step(started=[Started(7, 16, 4.0)])]
    for position in range(25):
        rows = [(i, ids[position]) for i, (ids, _, _) in enumerate(played) if position < len(ids)]
        ends = [
            Finished(7, index, "stop", None, trim)
            for index, (ids, _, trim) in enumerate(played)
            if position == max(len(ids) - 1, 0)
        ]
        steps.append(step(rows, finished=ends))

    def sometimes():
        return random.random() < 0.7

    [final] = render(steps, RequestOutputKind.FINAL_ONLY, **fields)
    deltas = render(steps, RequestOutputKind.DELTA, sometimes, sometimes, **fields)
    growing = render(steps, RequestOutputKind.CUMULATIVE, sometimes, **fields)

    [spooled] = render(steps, RequestOutputKind.FINAL_ONLY, should_spill=sometimes, **fields)

    assert spooled.outputs == growing[-1].outputs == final.outputs
    assert growing[-1].prompt_logprobs == deltas[0].prompt_logprobs == final.prompt_logprobs
    assert final.prompt_logprobs[0] is None
    assert final.prompt_logprobs[1][3].decoded_token == "ab"
    assert all(delta.prompt_logprobs is None for delta in deltas[1:])
    assert [delta.finished for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    assert final.num_cached_tokens == 16
    assert final.metrics.num_generation_tokens == sum(len(ids) for ids, _, _ in played)
    for whole, (token_ids, data, _) in zip(final.outputs, played, strict=True):
        parts = [part for delta in deltas for part in delta.outputs if part.index == whole.index]
        assert "".join(part.text for part in parts) == whole.text == data.decode(errors="replace")
        assert [one for part in parts for one in part.token_ids] == whole.token_ids == token_ids
        assert [one for part in parts for one in part.logprobs] == whole.logprobs
        assert parts[-1].cumulative_logprob == whole.cumulative_logprob
        assert sum(part.finished() for part in parts) == 1


def test_a_cumulative_output_does_not_change_after_it_is_returned():
    steps = [step([(0, 1)]), step([(0, 2)], finished=[Finished(7, 0, "length")])]
    first, last = render(steps, RequestOutputKind.CUMULATIVE, logprobs=1)
    assert (first.outputs[0].token_ids, len(first.outputs[0].logprobs)) == ([1], 1)
    assert (first.metrics.num_generation_tokens, last.outputs[0].text) == (1, "ab")


def test_logprobs_list_the_chosen_token_first_with_its_raw_bytes():
    steps = [step([(0, 5)], finished=[Finished(7, 0, "length")])]
    [output] = render(steps, RequestOutputKind.FINAL_ONLY, logprobs=1)
    chosen, best = output.outputs[0].logprobs[0].values()
    assert (chosen.rank, chosen.token_bytes, chosen.decoded_token) == (2, b"\xc3", "\ufffd")
    assert (best.rank, best.decoded_token) == (1, "b")


def test_ending_a_request_flushes_what_was_withheld_and_ignores_the_engines_late_word():
    params = SamplingParams(stop="abb", output_kind=RequestOutputKind.DELTA)
    state = RequestState(EngineRequest(7, np.array([1]), params), None, PIECES)
    collector, processor = OutputCollector("r", state), OutputProcessor()
    processor.add(state)
    processor.feed(step([(0, 3)], is_scored=False))
    assert collector.take().outputs[0].text == ""
    processor.discard(7)
    state.end("abort")
    assert not processor.feed(step([(0, 1)], finished=[Finished(7, 0, "abort")]))
    [last] = collector.take().outputs
    assert (last.text, last.finish_reason) == ("ab", "abort")
