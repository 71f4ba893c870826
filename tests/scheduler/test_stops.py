"""Where a sequence ends, and how much of its last bytes is not text."""

import pytest

from ebbtide.scheduler.stops import StopRules
from ebbtide.types.errors import InvalidRequestError
from tests.scheduler.toy import EOS, Toy, prompt, request, solo, vocabulary

WORDS = [b"<end>", b" green", b" blue", b" red", b"\xc3", b"\xa9"]
COUNT = [1, 2, 3] * 5


def feed(tokens, **params):
    """Returns the text, the number of tokens and the ending."""
    rules, tail = StopRules(), b""
    rules.vocabulary = vocabulary(WORDS)
    source = request(0, [1], **{"max_tokens": len(tokens), **params})
    strings = rules.encode_strings(source)
    for count, token in enumerate(tokens, start=1):
        ending, tail = rules.check(source, strings, tail, token, count)
        assert len(tail) <= max(map(len, strings), default=0)
        if ending:
            skipped = EOS if source.params.skip_special_tokens else None
            text = b"".join(WORDS[token] for token in tokens[:count] if token != skipped)
            return text[: len(text) - ending.trim_bytes].decode(), count, ending[:2]
    raise AssertionError("it never ended")


@pytest.mark.parametrize(
    ("stop", "text", "count", "matched"),
    [
        ([" blue red"], " green", 3, " blue red"),
        (["lu"], " green b", 2, "lu"),
        (["en"], " gre", 1, "en"),
        (["blue", "lu"], " green b", 2, "lu"),
        (["ue", "blue"], " green bl", 2, "ue"),
    ],
)
def test_the_stop_string_that_is_complete_first_cuts_the_text(stop, text, count, matched):
    assert feed(COUNT, stop=stop) == (text, count, ("stop", matched))
    assert feed(COUNT, stop=stop, include_stop_str_in_output=True)[0] == text + matched


def test_a_stop_string_matches_a_character_that_spans_tokens():
    assert feed([1, 4, 5, 2], stop=["né"]) == (" gree", 3, ("stop", "né"))


def test_matches_before_min_tokens_do_not_cut_the_text():
    text, count, _ = feed(COUNT, stop=["blue"], min_tokens=7)
    assert (text, count) == (" green blue red green blue red green ", 8)


def test_a_skipped_special_token_is_invisible_to_stop_strings():
    assert feed([1, EOS, 2], stop=["n b"])[2] == ("stop", "n b")
    assert feed([1, EOS, 2], stop=["n b"], skip_special_tokens=False)[2] == ("length", None)


def test_end_tokens_are_trimmed_and_only_listed_ones_are_named():
    assert feed([1, EOS], eos=(EOS,), skip_special_tokens=False) == (" green", 2, ("stop", None))
    assert feed(COUNT, stop_token_ids=[2]) == (" green", 2, ("stop", 2))
    assert feed(COUNT, stop_token_ids=[2], include_stop_str_in_output=True)[0] == " green blue"


def test_stop_strings_are_refused_without_a_vocabulary():
    with pytest.raises(InvalidRequestError, match="tokenizer"):
        StopRules().encode_strings(request(0, [1], stop="x"))


@pytest.mark.parametrize("length", [1, 17, 20])
@pytest.mark.parametrize("max_tokens", [0, 1, 2])
def test_the_smallest_budgets_are_met_exactly(length, max_tokens):
    toy = Toy()
    for index in (0, 1):
        (answer,) = toy.run(request(index, prompt(length), max_tokens=max_tokens, n=2))
        for choice in (answer.choices[0], answer.choices[1]):
            assert (len(choice.tokens), choice.ending[0]) == (max_tokens, "length")


def test_a_prompt_as_long_as_the_context_can_be_scored():
    scored = request(0, prompt(128), max_tokens=0, prompt_logprobs=1)
    assert Toy(num_blocks=8, max_model_len=128).run(scored) == [solo(scored)]


def test_one_requests_end_token_does_not_end_another():
    free = request(0, prompt(5), max_tokens=20)
    token = solo(free).choices[0].tokens[4]
    stopped = request(1, prompt(5), max_tokens=20, eos=(token,))
    assert Toy().run(free, stopped) == [solo(free), solo(stopped)]
