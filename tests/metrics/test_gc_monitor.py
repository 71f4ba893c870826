import contextlib
import gc
import json
import sys

import pytest

from ebbtide.metrics.gc_monitor import GCMonitor


def test_a_collection_at_the_recursion_limit_prints_nothing(monkeypatch, capfd):
    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)
    thresholds = gc.get_threshold()
    with contextlib.closing(GCMonitor(in_users_process=True)) as watch:
        gc.set_threshold(1, 1_000_000, 1_000_000)
        try:
            with pytest.raises(RecursionError):
                json.loads("[" * 200_000)
        finally:
            gc.set_threshold(*thresholds)
        gc.collect()
    assert watch.collections[2] == 1
    assert capfd.readouterr().err == ""
