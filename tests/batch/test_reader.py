"""Reading a batch: files as people save them, lines that are wrong, and files of other kinds."""

import codecs
import gzip
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebbtide.batch.lines import error_answer
from ebbtide.batch.reader import Input
from ebbtide.types.errors import EbbtideError, SettingsError
from tests.batch.jobs import COMPLETIONS, chat, completion, encoded, write_batch

LIMIT = 1024
# U+2028, U+0085 and U+001C end a line for `str.splitlines`, and U+010A has a byte 10 in UTF-16.
GOOD = [completion("a", prompt="one\u2028two\x85three\x1c \u010a 😀"), chat("b"), completion("é")]


def read(path, data=None):
    if data is not None:
        path.write_bytes(data)
    with path.open("rb") as file:
        source = Input(file, path.name, LIMIT)
        requests = list(source.requests())
    assert len(requests) == source.num_requests
    return source.digest, requests


def essence(request):
    """All that the output can depend on."""
    if request.fault is None:
        return request.line_id(0), request.custom_id, request.url, json.loads(request.body)
    return error_answer(request, 0, request.fault).line


@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    gaps=st.lists(
        st.lists(st.sampled_from(["\n", "\r\n", "\r", " \t\n", "\n\ufeff"]), min_size=1).map(
            "".join
        ),
        min_size=7,
        max_size=7,
    ),
    opens_blank=st.booleans(),
    ends_open=st.booleans(),
)
def test_the_way_a_file_is_saved_changes_nothing(
    tmp_path_factory, encoding, gaps, opens_blank, ends_open
):
    path = tmp_path_factory.getbasetemp() / "saved.jsonl"
    lines = [*GOOD, b"{broken", GOOD[0], completion("long", prompt="x" * 2 * LIMIT)]
    clean_digest, clean = read(write_batch(path, lines))
    text = gaps[-1] * opens_blank
    text += "".join(encoded(line).decode() + gap for line, gap in zip(lines, gaps, strict=False))
    digest, requests = read(path, (text.rstrip() if ends_open else text).encode(encoding))
    assert digest == clean_digest
    assert list(map(essence, requests)) == list(map(essence, clean))
    assert [json.loads(request.body) for request in requests[:3]] == [each["body"] for each in GOOD]


def without(field):
    return {name: value for name, value in completion("x").items() if name != field}


@pytest.mark.parametrize(
    ("line", "custom_id", "code", "cause"),
    [
        (b'{"custom_id": "x", "body": {', "x", "invalid_json_line", "line is not valid JSON"),
        (b'{"custom_id": "x", "body": {"n": NaN}}', "x", "invalid_json_line", "NaN"),
        (b'{"custom_id": "\xe9"}', None, "invalid_json_line", "not valid UTF-8: byte 15 is 0xe9"),
        (b'{"custom_id": "\\ud800"}', None, "invalid_json_line", "lone surrogate"),
        (b"custom_id,prompt", None, "invalid_json_line", "starts with 'custom_id,prompt'"),
        (b"[1, 2]", None, "invalid_json_line", "not a JSON object"),
        (b"\0\0\0", None, "invalid_json_line", "not a JSON object"),
        (encoded(completion("x")) + b",", "x", "invalid_json_line", "trailing"),
        (without("custom_id"), None, "missing_required_parameter", "custom_id is missing"),
        (completion(7), None, "invalid_custom_id", "not 7"),
        (completion(""), None, "invalid_custom_id", "not ''"),
        (completion("a"), "a", "duplicate_custom_id", "an earlier request"),
        (completion("x") | {"method": "GET"}, "x", "invalid_method", "not 'GET'"),
        (completion("x") | {"url": "/v1/moderations"}, "x", "invalid_url", "'/v1/moderations'"),
        (completion("x") | {"url": [COMPLETIONS]}, "x", "invalid_url", "url is ["),
        (without("url"), "x", "invalid_url", "url is missing"),
        (without("body"), "x", "missing_required_parameter", "body is missing"),
        (completion("x", prompt="é" * (LIMIT // 2)), "x", "request_too_large", "--max-body-bytes"),
        (completion("x", prompt="y" * 3_000_000), "x", "request_too_large", "over 1,024 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_spoils_no_other(tmp_path, line, custom_id, code, cause):
    _, requests = read(write_batch(tmp_path / "in", [GOOD[0], b"", line, GOOD[1]]))
    first, bad, last = requests
    assert (first.fault, last.fault, last.custom_id) == (None, None, "b")
    assert (bad.custom_id, bad.fault.code, bad.line_number) == (custom_id, code, 3)
    assert cause in str(bad.fault)
    assert len({request.line_id(0) for request in requests}) == 3


def test_the_limit_is_exact_whatever_ends_the_line(tmp_path):
    spare = LIMIT - len(encoded(completion("a", prompt="")))
    lines = [completion("a", prompt="x" * spare), completion("b", prompt="x" * (spare + 1))]
    _, (fits, does_not) = read(write_batch(tmp_path / "in", lines, codecs.BOM_UTF8, b"\r\n"))
    assert (fits.fault, does_not.fault.status) == (None, 413)


def test_the_method_may_be_left_out(tmp_path):
    lines = [without("method"), completion("y") | {"method": "post", "url": COMPLETIONS + "/"}]
    _, requests = read(write_batch(tmp_path / "in", lines))
    assert [(each.fault, each.url) for each in requests] == [(None, COMPLETIONS)] * 2


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (json.dumps(GOOD * 9).encode(), "is a JSON array"),
        (json.dumps(GOOD, indent=2).encode(), "is a JSON array"),
        (b"[\n" + b",\n".join(map(encoded, GOOD)) + b"\n]", "is a JSON array"),
        (json.dumps(GOOD[0], indent=2).encode(), "is indented JSON"),
        (gzip.compress(encoded(GOOD[0]), mtime=0), "compressed with gzip"),
        (json.dumps(GOOD[0]).encode("utf-16-le"), "NUL bytes"),
        (json.dumps(GOOD[0]).encode("utf-16") + b"x", "starts as UTF-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_refused_as_a_whole(tmp_path, data, cause):
    with pytest.raises(SettingsError, match=cause):
        read(tmp_path / "in", data)


def test_a_change_to_the_file_during_the_job_is_noticed(tmp_path):
    path = write_batch(tmp_path / "in", GOOD)
    with path.open("rb") as file:
        requests = Input(file, "in", LIMIT).requests()
        next(requests)
        write_batch(path, GOOD[:2])
        with pytest.raises(EbbtideError, match="was changed while the job ran"):
            next(requests)


def test_neither_many_lines_nor_a_huge_one_are_held(tmp_path):
    lines = [completion(f"request {number}", prompt="") for number in range(5_000)]
    path = write_batch(tmp_path / "in", [*lines, b"x" * 8_000_000, lines[0]])
    tracemalloc.start()
    with path.open("rb") as file:
        faults = [each.fault.code for each in Input(file, "in", LIMIT).requests() if each.fault]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert faults == ["request_too_large", "duplicate_custom_id"]
    assert peak < 400_000


def test_a_line_with_an_image_and_an_emoji_is_held_twice_at_most(tmp_path):
    size = 2**22
    line = json.dumps(completion("a", prompt=f"😀;base64,{'A' * size}"), ensure_ascii=False)
    (path := tmp_path / "in").write_text(f"\ufeff {line}\x1a \r\n", encoding="utf-8")
    with path.open("rb") as file:
        tracemalloc.start()
        requests = Input(file, "in", LIMIT, with_images=2 * size).requests()
        request = next(requests)
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        requests.close()
    assert json.loads(request.body) == json.loads(line)["body"]
    assert held < 1.2 * size
    assert peak < 2.5 * size
