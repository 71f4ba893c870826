import math
import pickle

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebbtide import sampling_params as sampling
from ebbtide.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams
from ebbtide.types.errors import InvalidRequestError

NUMBERS = (
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
INTEGERS = ("n", "top_k", "seed", "max_tokens", "min_tokens", "truncate_prompt_tokens")
WRONG = [
    *((name, value) for name in NUMBERS for value in (math.nan, math.inf, True, "1", None, -3)),
    *((name, value) for name in INTEGERS for value in (1.5, True, "1", 2**64, -(2**64))),
    ("n", 0),
    ("temperature", 2.01),
    ("top_p", 0),
    ("top_p", 1.01),
    ("top_k", -2),
    ("repetition_penalty", 0),
    ("max_tokens", -1),
    ("min_tokens", 17),
    ("truncate_prompt_tokens", 0),
    ("logprobs", -2),
    ("prompt_logprobs", 1.0),
    ("stop", ""),
    ("stop", ["a", 1]),
    ("stop", b"a"),
    ("stop", "\ud800"),
    ("stop", "x" * (sampling.MAX_PHRASE_CHARACTERS + 1)),
    ("stop", ["x"] * (sampling.MAX_STOP_STRINGS + 1)),
    ("stop_token_ids", 2),
    ("stop_token_ids", [-1]),
    ("stop_token_ids", ["dog"]),
    ("allowed_token_ids", []),
    ("allowed_token_ids", range(10**12)),
    ("bad_words", [""]),
    ("logit_bias", {"dog": 1}),
    ("logit_bias", {"-1": 1}),
    ("logit_bias", {1: math.nan}),
    ("logit_bias", {1: math.inf}),
    ("logit_bias", [1]),
    ("ignore_eos", "false"),
    ("ignore_eos", 2),
    ("stop_token_ids", [None]),
    ("output_kind", "delta"),
    ("structured_outputs", {"json": {}}),
]


@pytest.mark.parametrize(("name", "value"), WRONG, ids=lambda value: ascii(value)[:24])
def test_wrong_value_is_refused_in_one_line_that_names_the_field(name, value):
    with pytest.raises(ValueError, match=name) as caught:
        SamplingParams(**{name: value})
    assert caught.value.param == name
    assert "\n" not in str(caught.value)
    assert len(str(caught.value)) < 200


def test_defaults_are_vllms():
    params = SamplingParams()
    assert (params.n, params.temperature, params.top_p, params.top_k) == (1, 1, 1, 0)
    assert (params.max_tokens, params.min_tokens, params.repetition_penalty) == (16, 0, 1)
    assert params.stop == params.stop_token_ids == params.bad_words == []
    assert params.output_kind is RequestOutputKind.CUMULATIVE


def test_loose_forms_are_normalised():
    params = SamplingParams(
        stop="end",
        seed=-1,
        logprobs=True,
        top_k=np.int64(3),
        temperature=np.float32(0.5),
        stop_token_ids=np.array([4, 4, 5]),
        logit_bias={"7": 1},
        ignore_eos=np.True_,
        skip_special_tokens=0,
    )
    plain = SamplingParams(
        stop=["end"],
        logprobs=1,
        top_k=3,
        temperature=0.5,
        stop_token_ids=[4, 5],
        logit_bias={7: 1.0},
        ignore_eos=True,
        skip_special_tokens=False,
    )
    assert msgspec.json.encode(params) == msgspec.json.encode(plain)


def test_from_optional_reads_none_as_not_given_and_clips_biases():
    params = SamplingParams.from_optional(top_p=None, max_tokens=None, logit_bias={"3": -500})
    assert params == SamplingParams(max_tokens=None, logit_bias={3: -100})


def test_clone_shares_nothing_and_checks_later_assignments():
    params = SamplingParams(stop=["a"], logit_bias={1: 1})
    clone = params.clone()
    clone.stop.append("b")
    clone.logit_bias[2] = 1
    assert params == SamplingParams(stop=["a"], logit_bias={1: 1})
    params.temperature = -1
    with pytest.raises(InvalidRequestError, match="temperature"):
        params.clone()


def test_stop_strings_need_text():
    with pytest.raises(InvalidRequestError, match="detokenize"):
        SamplingParams(stop="a", detokenize=False)


@pytest.mark.parametrize(
    ("name", "value"), [("beam_width", 0), ("max_tokens", -1), ("length_penalty", math.nan)]
)
def test_beam_settings_are_checked(name, value):
    with pytest.raises(InvalidRequestError, match=name):
        BeamSearchParams(**{"beam_width": 2, "max_tokens": 4, name: value})


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.integers() | st.text(), inner),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(SamplingParams.__struct_fields__), anything, max_size=2))
def test_whatever_is_accepted_reaches_another_process_unchanged(fields):
    try:
        params = SamplingParams(**fields)
    except InvalidRequestError:
        return
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(params), type=SamplingParams) == params
    assert pickle.loads(pickle.dumps(params)) == params
