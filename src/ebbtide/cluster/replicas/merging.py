"""Makes one reply of what every replica has answered to the same request."""

import re
from collections.abc import Iterable, Sequence

import msgspec

from ebbtide.server.openai import replies

_FAMILY_START = re.compile(rb"^(?=# HELP )", re.MULTILINE)


def merged_metrics(expositions: Iterable[bytes]) -> bytes:
    """Prometheus wants the samples of a metric together, under one HELP and one TYPE line."""
    families: dict[bytes, list[bytes]] = {}
    for exposition in expositions:
        for family in _FAMILY_START.split(exposition)[1:]:
            help, kind, samples = family.split(b"\n", 2)
            families.setdefault(kind, [help, b"\n", kind, b"\n"]).append(samples)
    return b"".join(part for parts in families.values() for part in parts)


def merged_reply(shape: type[msgspec.Struct] | None, bodies: Sequence[bytes]) -> msgspec.Struct:
    """For the routes that go to every replica, whose replies have this shape."""
    if shape is replies.Profile:
        profiles = [msgspec.json.decode(body, type=replies.Profile) for body in bodies]
        tables = [f"{profile.trace}\n{profile.table}" for profile in profiles]
        return replies.Profile(profiles[0].trace, "\n\n".join(tables))
    if shape is replies.SleepState:
        states = (msgspec.json.decode(body, type=replies.SleepState) for body in bodies)
        return replies.SleepState(any(state.is_sleeping for state in states))
    outcomes = (msgspec.json.decode(body, type=replies.Success) for body in bodies)
    return replies.Success(all(outcome.success for outcome in outcomes))
