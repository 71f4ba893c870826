"""How much of their search the costliest random tests make. EBBTIDE_STRESS_FACTOR multiplies it."""

import os

_FACTOR = float(os.environ.get("EBBTIDE_STRESS_FACTOR", 1))


def examples(usual):
    return round(usual * _FACTOR)
