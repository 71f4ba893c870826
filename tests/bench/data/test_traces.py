"""Trace files, however they were saved."""

import csv
import json
from datetime import datetime

import pytest

from ebbtide import EbbtideError
from ebbtide.bench.data.traces import TraceEntry, read_azure_trace, read_mooncake_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2023-11-16 23:59:58.5000000,1374,44\n2023-11-17 00:00:01.0000000,96,109\n"
AZURE_ENTRIES = [TraceEntry(0.0, 1374, 44), TraceEntry(2.5, 96, 109)]
RECORDS = [
    {"timestamp": 1000, "input_length": 600, "output_length": 5, "hash_ids": [7, 8]},
    {"timestamp": 3500, "input_length": 700, "output_length": 6, "hash_ids": [7, 9]},
]
MOONCAKE = "".join(json.dumps(record) + "\n" for record in RECORDS)


def saved(folder, content):
    path = folder / "trace"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def with_times(first, second):
    return f'{HEADER}"{first}",1374,44\n"{second}",96,109\n'


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        AZURE.encode("utf-8-sig"),
        AZURE.encode("utf-16"),
        AZURE.replace("\n", "\r\n\r\n"),
        AZURE.replace(",", ";").replace(".", ","),
        AZURE.replace(",", "\t"),
        AZURE.replace(",", " , "),
        "Requests, November\n,,\n" + AZURE + ",,\n",
        AZURE.lower().replace("tokens", " tokens"),
        AZURE.replace("1374", '"1,374"'),
        AZURE.replace("1374", "1.374"),
        AZURE.replace("1374", "1374.000").replace(",96", ",96.000"),
        "id,GeneratedTokens,Timestamp,ContextTokens\nb,109,12.5,96\na,44,10,1374\n",
        with_times("2023-11-17T00:59:58.5+01:00", "2023-11-17T00:00:01Z"),
        with_times("16/11/2023 23:59:58.5", "17/11/2023 00:00:01"),
        with_times("11/16/2023 11:59:58.5 PM", "11/17/2023 12:00:01 AM"),
        with_times("05.11.2023 23:59:58,5", "06.11.2023 00:00:01"),
        with_times("12/11/2023 23:59:58.5", "13/11/2023 00:00:01"),
        with_times("05/11/2023 10:00:00", "05/11/2023 10:00:02.5"),
        with_times("Nov 16, 2023 23:59:58.5", "Nov 17, 2023 00:00:01"),
        with_times(1700179198500, 1700179201000),
    ],
)
def test_azure_trace_is_the_same_however_it_was_saved(tmp_path, content):
    assert read_azure_trace(saved(tmp_path, content)) == AZURE_ENTRIES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "header of TIMESTAMP"),
        (HEADER, "no rows"),
        (AZURE.replace("1374", "1,374"), "line 2: the row has 4 cells"),
        (AZURE.replace("109", "many"), "line 3: GeneratedTokens 'many'"),
        (AZURE.replace("109", "-1"), "line 3: GeneratedTokens '-1'"),
        (AZURE.replace("109", "10.5"), "not a whole number"),
        (HEADER + "0,1.000,5\n", "thousands or decimals"),
        (with_times("05/11/2023 23:59:58", "06/11/2023 00:00:01"), "day or the month first"),
        (with_times(45246.76, 45246.77), "a spreadsheet's days"),
        (with_times("15:46.7", "15:51.0"), "line 2: time '15:46.7'"),
        (b"\x1f\x8b\x08\x00", "not UTF-8"),
    ],
)
def test_unclear_azure_trace_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(EbbtideError, match=message):
        read_azure_trace(saved(tmp_path, content))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("1 Dec 2023 1:02", "1 Dec 2023 1:03 +99:00", "line 3: time"),
        ("1:02:03", f"1:02 {'9' * 40}m", "line 3: time"),
        ("-1e308", "1e308", "over 100 years"),
        ("0", "1700000000000", "over 100 years"),
    ],
)
def test_times_that_cannot_be_are_refused(tmp_path, first, second, message):
    content = f"TIMESTAMP,ContextTokens,GeneratedTokens\n{first},1,1\n{second},1,1"
    with pytest.raises(EbbtideError, match=message):
        read_azure_trace(saved(tmp_path, content))


@pytest.mark.parametrize(
    "content",
    [
        MOONCAKE,
        MOONCAKE.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        MOONCAKE.upper(),
        MOONCAKE.replace("600", '"600"').replace("700", "700.0").replace("[7, 9]", '["7", 9]'),
        json.dumps(RECORDS, indent=2),
    ],
)
def test_mooncake_trace_is_the_same_however_it_was_saved(tmp_path, content):
    entries = read_mooncake_trace(saved(tmp_path, content))
    assert entries == [TraceEntry(0.0, 600, 5, (0, 1)), TraceEntry(2.5, 700, 6, (0, 2))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "no records"),
        (MOONCAKE[:-9], "line 2: not valid JSON"),
        (json.dumps(RECORDS)[:-1], "ends inside an array"),
        (MOONCAKE + "7", "line 3: expected a JSON object"),
        (MOONCAKE.replace("hash_ids", "ids"), 'line 1: a Mooncake record needs "hash_ids"'),
        (MOONCAKE.replace("3500", "NaN"), "line 2: timestamp nan"),
        pytest.param('{"a":' * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_bad_mooncake_trace_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(EbbtideError, match=message):
        read_mooncake_trace(saved(tmp_path, content))


def test_published_azure_trace_matches_a_plain_reading(shared_data):
    path = shared_data / "azure_conversation_trace.csv"
    rows = list(csv.reader(path.read_text().splitlines()))[1:]
    entries = read_azure_trace(path)
    assert [(e.input_len, e.output_len) for e in entries] == [(int(r[1]), int(r[2])) for r in rows]
    span = datetime.fromisoformat(rows[-1][0]) - datetime.fromisoformat(rows[0][0])
    assert entries[-1].arrival == pytest.approx(span.total_seconds())


def test_published_mooncake_trace_matches_a_plain_reading(shared_data):
    path = shared_data / "mooncake_conversation_trace.jsonl"
    records = list(map(json.loads, path.read_text().splitlines()))
    entries = read_mooncake_trace(path)
    assert [entry.input_len for entry in entries] == [record["input_length"] for record in records]
    assert len({id_ for entry in entries for id_ in entry.hash_ids}) == len(
        {id_ for record in records for id_ in record["hash_ids"]}
    )
