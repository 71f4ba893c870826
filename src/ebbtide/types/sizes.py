"""Byte counts: units, rounding, and how they are shown to people."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
FLOAT_BYTES = 4  # of a float32


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def format_bytes(num_bytes: float) -> str:
    if abs(num_bytes) >= 10 * GIB:
        return f"{num_bytes / GIB:,.1f} GiB"
    if abs(num_bytes) >= MIB or num_bytes == 0:
        return f"{num_bytes / MIB:,.1f} MiB"
    return f"{num_bytes / KIB:,.1f} KiB"


def size_flag(num_bytes: int) -> str:
    """The least whole number of MiB that holds `num_bytes`, as a flag takes it."""
    return f"{round_up(num_bytes, MIB) // MIB}MiB"
