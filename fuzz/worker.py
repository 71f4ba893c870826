"""Runs one target under libFuzzer, in a process that ends with it. `__main__` starts it."""

import hashlib
import logging
import sys
import traceback
from pathlib import Path

import atheris

MOST_SECONDS = 30  # for one input; more is a hang
MOST_MEGABYTES = 1500  # resident
MOST_INPUT_BYTES = 64 * 1024


def main(name: str, seconds: str, results: Path, scratch: Path) -> None:
    # Atheris cannot instrument what an editable install's finder loads, so Python's own goes first.
    sys.meta_path.sort(key=lambda finder: "ScikitBuild" in type(finder).__name__)
    with atheris.instrument_imports(include=["ebbtide"]):
        from fuzz.mutation import Mutator, words_in
        from fuzz.target import open_target

        target = (opened := open_target(name, scratch)).__enter__()
        for data in target.seeds:  # this also imports whatever the product imports late
            assert target.accepts(data), f"a seed is refused: {data[:200]!r}"
            (results / "corpus" / hashlib.sha1(data).hexdigest()).write_bytes(data)
    logging.disable(logging.WARNING)
    places_seen = set()

    def try_input(data: bytes) -> None:
        """libFuzzer would stop at the first crash. This keeps one input for each, and goes on."""
        try:
            target.accepts(data)
        except KeyboardInterrupt:
            raise
        except BaseException as crash:  # a panic in a library written in Rust is no Exception
            frame = traceback.extract_tb(crash.__traceback__)[-1]
            place = f"{type(crash).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if place not in places_seen:
                places_seen.add(place)
                (results / "crashes" / place).write_bytes(data)
                traceback.print_exc()

    def mutate(data: bytes, most_bytes: int, seed: int) -> bytes:
        return mutator.mutate(data, seed)[:most_bytes]

    mutator = Mutator(words_in(target.sources), lambda data: atheris.Mutate(data, len(data) + 64))
    options = {
        "max_total_time": seconds,
        "timeout": MOST_SECONDS,
        "rss_limit_mb": MOST_MEGABYTES,
        "max_len": MOST_INPUT_BYTES,
        "artifact_prefix": f"{results / 'crashes'}/",
        "report_slow_units": MOST_SECONDS,
        "print_final_stats": 1,
    }
    words = [sys.argv[0], str(results / "corpus")]
    words += [f"-{option}={value}" for option, value in options.items()]
    atheris.Setup(words, try_input, custom_mutator=mutate)
    try:
        atheris.Fuzz()
    finally:
        opened.__exit__(None, None, None)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
