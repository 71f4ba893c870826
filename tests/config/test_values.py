from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from ebbtide.config.parsing.values import convert, parse_bytes, parse_json_object, parse_seconds


@pytest.mark.parametrize(
    ("given", "annotation", "value"),
    [
        ("8k", int, 8000),
        ("8K", int, 8192),
        ("25.6k", int, 25_600),
        ("1M", int, 1_048_576),
        ("10_000", int, 10_000),
        ("010", int, 10),
        ("1e3", int, 1000),
        ("9223372036854775807", int, 2**63 - 1),
        (np.int64(7), int, 7),
        (4096.0, int, 4096),
        (4, float, 4.0),
        ("Yes", bool, True),
        ("OFF", bool, False),
        (0, bool, False),
        (Path("/models/a"), str, "/models/a"),
        ("32", Literal[16, 32], 32),
        ("FCFS", Literal["fcfs", "priority"], "fcfs"),
        ("torch.bfloat16", Literal["auto", "bfloat16"], "bfloat16"),
        ("one", tuple[str, ...], ("one",)),
        (['["a", "b"]'], tuple[str, ...], ("a", "b")),
        ("12", int | None, 12),
    ],
)
def test_a_value_is_read_as_its_type(given, annotation, value):
    converted = convert(given, annotation)
    assert converted == value
    assert type(converted) is type(value)


@pytest.mark.parametrize(
    ("given", "annotation"),
    [
        *[(given, int) for given in ("1.5", "8kb", "1,000", "", True, [1], "nan", "9" * 5000)],
        (2**64, int),
        *[(given, float) for given in ("nan", "inf", "0,9", True, 10**400)],
        *[(given, bool) for given in ("maybe", 2, "")],
        *[(given, str) for given in (3, "\udcff", "a\0b")],
        ("24", Literal[16, 32]),
        (["[1,"], tuple[str, ...]),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_wrong_value_is_refused(given, annotation):
    with pytest.raises(ValueError, match=r"^must be"):
        convert(given, annotation)


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("1500MiB", 1500 * 2**20),
        ("1500 mib", 1500 * 2**20),
        ("1.5GB", 1_500_000_000),
        ("2Gi", 2**31),
        ("2G", 2**31),
        ("2g", 2_000_000_000),
        ("0.1GiB", 107_374_182),
        ("512B", 512),
        (4096, 4096),
    ],
)
def test_byte_sizes(given, size):
    assert parse_bytes(given) == size


@pytest.mark.parametrize("given", ["-1GiB", "1.5", "GiB", "3 bananas", "1e99TiB"])
def test_a_wrong_byte_size_is_refused(given):
    with pytest.raises(ValueError, match=r"^must be"):
        parse_bytes(given)


def test_a_json_object_is_copied_so_that_settings_stay_frozen():
    given = {"rope": {"factors": (1, np.float32(2))}}
    value = parse_json_object(given)
    given["rope"].clear()
    assert value == {"rope": {"factors": [1, 2.0]}}


def test_json_that_is_not_plain_or_not_bounded_is_refused():
    endless = {}
    endless["self"] = endless
    wide = [0] * 100
    for given, cause in [
        ("[1]", "JSON object"),
        ("{'a': 1}", "character 2"),
        ('{"a": NaN}', "finite"),
        ({"a": print}, "must be JSON"),
        ('{"a":' * 100_000, "nested"),
        (endless, "nested"),
        ({"a": [[[wide] * 100] * 100] * 100}, "at most 50,000"),
    ]:
        with pytest.raises(ValueError, match=cause):
            parse_json_object(given)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(90, 90), ("1.5", 1.5), ("500ms", 0.5), ("10M", 600), ("1h 30m", 5400), ("2 min", 120)],
)
def test_durations(given, seconds):
    assert parse_seconds(given) == seconds


@pytest.mark.parametrize("given", ["", "m", "5x", "1h30", "-5m", "nan", True, "5 months"])
def test_a_wrong_duration_is_refused(given):
    with pytest.raises(ValueError, match="such as 90, 500ms"):
        parse_seconds(given)
