"""Which replica gets a request. None of this needs Ray."""

import json
import pickle
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebbtide.cluster.replicas.balancer import Balancer
from ebbtide.cluster.replicas.prefixes import BLOCK_BYTES, MAX_BYTES, prefix_keys

NAMES = {None: "a", "a": "a", "alias": "a", "b": "b"}
SYSTEM = {"role": "system", "content": "Be brief, é. " * 50}


def keys_of(**fields):
    return prefix_keys(json.dumps(fields).encode(), NAMES)


def chain(*blocks):
    return [hash(blocks[: end + 1]) for end in range(len(blocks))]


def sent(balancer, keys, replicas="xyz"):
    """Where a request goes that ends at once."""
    route = balancer.route(keys)
    name = route.choose(replicas)
    route.close()
    return name


def test_a_later_turn_begins_with_the_keys_of_the_earlier():
    first = keys_of(messages=[SYSTEM])
    later = keys_of(messages=[SYSTEM, {"role": "user", "content": "More. " * 50}], max_tokens=3)
    assert 4 < len(first) < len(later)
    assert later[: len(first)] == first


def test_an_agents_header_and_moving_marks_do_not_change_its_keys():
    def keys(header, *messages):
        texts = (f"x-anthropic-billing-header: {header}", SYSTEM["content"])
        return keys_of(system=[{"type": "text", "text": text} for text in texts], messages=messages)

    text = "More. " * 50
    marked = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]
    first = keys(1, {"role": "user", "content": marked})
    later = keys(2, {"role": "user", "content": text}, {"role": "assistant", "content": marked})
    assert len(keys(3)) < len(first) < len(later)
    assert later[: len(first)] == first


def test_the_spelling_of_a_request_does_not_matter():
    plain = keys_of(model="a", messages=[SYSTEM])
    other = {"messages": [dict(reversed(SYSTEM.items()))], "tools": None, "model": "alias"}
    spelled = json.dumps(other, indent=2, ensure_ascii=False).encode("utf-8-sig")
    assert prefix_keys(spelled, NAMES) == keys_of(messages=[SYSTEM]) == plain
    for prompt in ("text " * 99, list(range(99))):
        assert keys_of(prompt=[prompt, prompt[::-1]]) == keys_of(prompt=prompt) != []


@pytest.mark.parametrize("change", [{"model": "b"}, {"cache_salt": "s"}, {"tools": [{"a": 1}]}])
def test_what_keeps_caches_apart_keeps_keys_apart(change):
    assert set(keys_of(messages=[SYSTEM])).isdisjoint(keys_of(messages=[SYSTEM], **change))


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"model": 1}', b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 99_999,
     b'{"prompt": %b}' % (b"[" * 99_999 + b"]" * 99_999), b'{"prompt": [%b]}' % (b"9" * 40)],
    ids=range(8),
)  # fmt: skip
def test_a_faulty_body_has_no_keys(body):
    assert prefix_keys(body, NAMES) == []


def test_a_huge_prompt_has_a_bounded_number_of_keys():
    assert len(keys_of(prompt="x" * 3 * MAX_BYTES)) == MAX_BYTES // BLOCK_BYTES


def test_a_common_opening_does_not_draw_every_conversation_to_one_replica():
    balancer = Balancer("prefix")
    homes = [sent(balancer, chain("system", *[user] * 20)) for user in range(30)]
    assert Counter(homes) == {"x": 10, "y": 10, "z": 10}
    for user in random.Random(0).sample(range(30), 30):
        assert sent(balancer, chain("system", *[user] * 40)) == homes[user]


def test_round_robin_takes_turns_whatever_the_prompt():
    balancer = Balancer("round-robin")
    assert "".join(sent(balancer, chain(1, 2)) for _ in range(6)) == "xyzxyz"


def test_the_oldest_prompt_is_forgotten_from_its_end():
    balancer = Balancer("prefix", remembered_blocks=6)
    for prompt in (chain(*"abcd"), chain(*"efgh")):
        sent(balancer, prompt, "x")
    assert sent(balancer, chain(*"ab", *"q" * 6), "yx") == "x"
    assert sent(balancer, chain(*"efgh"), "yx") == "y"


def test_a_silent_or_failed_replica_is_left_for_another():
    balancer = Balancer("prefix")
    route = balancer.route(chain(1))
    assert "".join(route.choose("xy") for _ in range(6)) == "xxxxyy"
    route.shun()
    assert route.choose("xyz") == "z"
    route.shun()
    assert route.choose("z") == "z"
    assert pickle.loads(pickle.dumps(route)) is None


def common_length(one, other):
    return max(end for end in range(len(one) + 1) if one[:end] == other[:end])


_PROMPTS = st.lists(st.integers(0, 1), min_size=1, max_size=8).map(tuple)


@given(
    st.lists(
        st.tuples(st.just("open"), _PROMPTS, st.integers(1, 8))
        | st.tuples(st.sampled_from(["close", "replace"]), st.integers(0, 99), st.just(1)),
        max_size=40,
    )
)
def test_the_longest_match_wins_among_those_that_are_not_overloaded(events):
    balancer = Balancer("prefix")
    seen = {name: [] for name in "xyz"}
    open_routes = []
    for step, (kind, value, times) in enumerate(events):
        if kind == "replace":
            del seen[list(seen)[value % 3]]
            seen[f"new {step}"] = []
        elif kind == "close" and open_routes:
            open_routes.pop(value % len(open_routes)).close()
        for _ in range(times if kind == "open" else 0):
            loads = {name: sum(each.replica == name for each in open_routes) for name in seen}
            shared = {
                name: max((common_length(value, old) for old in olds), default=0)
                for name, olds in seen.items()
            }
            fit = [name for name in seen if loads[name] <= 1.5 * min(loads.values()) + 4]
            open_routes.append(balancer.route(chain(*value)))
            chosen = open_routes[-1].choose(seen)
            assert (-shared[chosen], loads[chosen]) == min((-shared[n], loads[n]) for n in fit)
            seen[chosen].append(value)
