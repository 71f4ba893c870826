"""What the engine lends of its budget to the process that holds the open requests."""

import msgspec

from ebbtide.types.sizes import MIB

# Set aside even while no request is open: bodies arrive before the engine has heard of them.
LEAST_REQUEST_BYTES = 16 * MIB


class Lease(msgspec.Struct, frozen=True):
    granted: int  # set aside now
    room: int  # what a queue may grow to, so that the KV cache still has most of the memory
    most: int  # what may be asked for: all but the KV of one sequence
    planned: int  # the plan's estimate of the HTTP process while no request is open
    overrun: int = 0  # what the engine's process was last measured to hold beyond its plan
