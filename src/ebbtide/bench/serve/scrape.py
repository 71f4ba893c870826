"""Reads the text that a server's /metrics answers with."""

import time
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    """Raises ValueError for text that is not in Prometheus's format."""

    def __init__(self, text: str, prefix: str = "") -> None:
        """Reads only the lines that start with `prefix`."""
        self.time = time.monotonic()
        self._samples: defaultdict[str, list[tuple[dict[str, str], float]]] = defaultdict(list)
        wanted = "\n".join(line for line in text.split("\n") if line.startswith(prefix))
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                self._samples[sample.name].append((sample.labels, sample.value))

    def total(self, name: str, **labels: str) -> float:
        """The sum of the samples of that name which have these labels."""
        samples = self._samples[name]
        return sum(value for theirs, value in samples if labels.items() <= theirs.items())

    def labels(self, name: str) -> list[dict[str, str]]:
        return [labels for labels, _ in self._samples[name]]
