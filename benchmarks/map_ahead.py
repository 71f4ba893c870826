"""Whether the background thread maps a GPU's pages as fast as a prefill fills them, with no GPU.

python -m benchmarks.map_ahead

The driver is the tests' stand-in, which here takes the time that it charges.
"""

import os
import time
from contextlib import closing

from ebbtide.backends.cuda.discovery import STAND_IN_VARIABLE
from ebbtide.memory.pages import Ledger
from tests.backends.cuda.prefill_mapping import LIMIT, LOADS, idle_engine, prefill
from tests.backends.cuda.stand_in import StandIn


def measure(lengths: list[int]) -> str:
    driver = StandIn()
    os.environ |= {STAND_IN_VARIABLE: driver.path, "TRITON_INTERPRET": "1"}
    with closing(Ledger(LIMIT)) as ledger:
        engine, _ = idle_engine(driver, ledger, time.sleep)
        driver["takes_time"], driver["other_us"] = 1, 0
        start = time.monotonic()
        prefill(engine, lengths)
        return (
            f"{sum(lengths) / (time.monotonic() - start):,.0f} tokens a second; the driver took "
            f"{driver['watched_us'] / 1e3:,.0f} ms of the step's thread, and "
            f"{driver['other_us'] / 1e3:,.0f} ms of the background one"
        )


if __name__ == "__main__":
    for name, lengths in LOADS.items():
        print(f"{name}: {measure(lengths)}")
