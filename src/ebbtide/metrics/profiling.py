"""Gathers spans from engines, runners and their callers into one trace and one table."""

import os
import re
import sys
import tempfile
import time
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ebbtide.io.output_files import replacing
from ebbtide.metrics.gc_monitor import PauseListener
from ebbtide.types.checks import refusal
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.step import Span

# Of each track, about 20 MB of trace. Later spans still count in the table.
MAX_SPANS = 200_000
TRACE_VERSION = 1


@dataclass(frozen=True, slots=True)
class ProfileReport:
    path: Path  # the trace, which https://ui.perfetto.dev opens
    table: str  # where the time went


def show_profile(path: str, table: str) -> Path:
    print(f"{table}\nTrace for https://ui.perfetto.dev: {path}", flush=True)
    return Path(path)


def checked_prefix(prefix: object) -> str:
    """What a trace's file name begins with."""
    if prefix is None or prefix == "":
        return "ebbtide"
    if isinstance(prefix, str) and re.fullmatch(r"[^/\\]{1,50}", prefix) and prefix.isprintable():
        return prefix
    raise refusal("profile_prefix", "a name of at most 50 characters, with no slash", prefix)


def trace_folder(directory: str | os.PathLike[str]) -> Path:
    """Makes the folder if it is missing, and checks that a file can be written in it."""
    folder = Path(os.path.expanduser(directory))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:  # the second is for a null character
        cause = getattr(error, "strerror", error)
        raise InvalidRequestError(
            f"cannot write a trace in {str(folder)!r}: {cause}. The profile goes on; stop "
            "it again with a folder that can be written to."
        ) from None
    return folder


class _Track:
    """One row of the timeline. It is flat, so that recording makes no work for the collector."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.times = array("q")  # start, end, start, end, ...
        self.calls: dict[str, int] = {}
        self.total_ns: dict[str, int] = {}
        self.cut_at_ns: int | None = None  # into the profile, when its source ran out of room

    def add(self, name: str, start_ns: int, end_ns: int, nested_ns: int) -> None:
        self.calls[name] = self.calls.get(name, 0) + 1
        self.total_ns[name] = self.total_ns.get(name, 0) + end_ns - start_ns - nested_ns
        if len(self.names) < MAX_SPANS:
            self.times.extend((start_ns, end_ns))
            self.names.append(sys.intern(name))


class Profiler:
    """Records from when it is made until `close` or `finish`. Times are `time.monotonic_ns`."""

    def __init__(self, prefix: str | None = None) -> None:
        self._prefix = checked_prefix(prefix)
        self._tracks: dict[str, _Track] = {}
        self._start_ns = time.monotonic_ns()
        self._end_ns = 0
        self._pauses = _Track()
        self._listener = PauseListener(self._add_pause)

    def add(
        self, name: str, start_ns: int, end_ns: int, track: str = "output", nested_ns: int = 0
    ) -> None:
        """`nested_ns` is time inside the span that other spans account for in the table."""
        if track not in self._tracks:
            self._tracks[track] = _Track()
        self._tracks[track].add(name, start_ns, end_ns, nested_ns)

    def add_spans(self, spans: Iterable[Span], track: str) -> None:
        for name, start_ns, end_ns in spans:
            self.add(name, start_ns, end_ns, track)

    def mark_cut(self, track: str, at_ns: int) -> None:
        """Has the table say that it lacks the track's spans from this time on."""
        self._tracks[track].cut_at_ns = at_ns - self._start_ns

    def close(self) -> None:
        """Stops the clock, so that gathering the runners' spans is not in the profile itself."""
        self._listener.close()
        self._end_ns = self._end_ns or time.monotonic_ns()

    def finish(self, folder: Path) -> ProfileReport:
        """Writes the trace to a new file in a `trace_folder`."""
        self.close()
        wall_ns = self._end_ns - self._start_ns
        # A copy, because another thread may still be adding output spans.
        tracks = {**self._tracks, "garbage collector": self._pauses}
        stamp = time.strftime("%Y%m%d-%H%M%S")
        path = folder / f"{self._prefix}-{stamp}-{self._start_ns % 10**9:09d}.trace.json"
        with replacing(path) as file:
            # The events come first: some versions of Perfetto stop at a key that they do not know.
            file.write(b'{"traceEvents":[\n')
            for index, event in enumerate(self._events(tracks)):
                file.write((b",\n" if index else b"") + msgspec.json.encode(event))
            file.write(b'\n],"otherData":{"version":%d}}\n' % TRACE_VERSION)
        return ProfileReport(path, _table(tracks, wall_ns))

    def _add_pause(self, generation: int, start_ns: int, end_ns: int) -> None:
        self._pauses.add(f"GC pause, generation {generation}", start_ns, end_ns, 0)

    def _events(self, tracks: dict[str, _Track]) -> Iterator[dict[str, object]]:
        """Events of the Chrome trace format, whose times are in microseconds."""
        yield {"ph": "M", "name": "process_name", "pid": 1, "tid": 1, "args": {"name": "ebbtide"}}
        for thread, (title, track) in enumerate(tracks.items(), start=1):
            place = {"pid": 1, "tid": thread}
            yield {"ph": "M", "name": "thread_name", "args": {"name": title}, **place}
            for index, name in enumerate(track.names):
                start_ns, end_ns = track.times[2 * index : 2 * index + 2]
                start, duration = (start_ns - self._start_ns) / 1e3, (end_ns - start_ns) / 1e3
                yield {"ph": "X", "name": name, "cat": title, "ts": start, "dur": duration, **place}


def _table(tracks: dict[str, _Track], wall_ns: int) -> str:
    heading = f"Where {wall_ns / 1e6:,.1f} ms went"
    lines = [f"{heading:<34}{'calls':>10}{'total ms':>12}{'mean us':>12}{'share':>8}"]
    for title, track in tracks.items():
        if track.calls:
            lines.append(title)
        for name, total_ns in sorted(track.total_ns.items(), key=lambda row: -row[1]):
            calls = track.calls[name]
            lines.append(
                f"  {name:<32}{calls:>10,}{total_ns / 1e6:>12,.2f}"
                f"{total_ns / calls / 1e3:>12,.1f}{total_ns / wall_ns:>8.1%}"
            )
        if sum(track.calls.values()) > MAX_SPANS:
            lines.append(f"  The trace holds only the first {MAX_SPANS:,} spans of these.")
        if track.cut_at_ns is not None:
            lines.append(f"  These were timed only in the first {track.cut_at_ns / 1e6:,.1f} ms.")
    return "\n".join(lines)
