"""What an `Exchange` needs of the way to its client, beyond ASGI."""

from collections.abc import Callable

from ebbtide.serving.memory.budget import RequestBudget


class Peer:
    """Requests find one in `scope["state"]["connection"]`.

    As it stands it is for another ASGI server's connection, of which nothing is known.
    """

    def __init__(self, budget: RequestBudget) -> None:
        self.budget = budget
        self.is_lost = False
        self.on_lost: Callable[[], None] | None = None

    def is_keeping_up(self) -> bool:
        """Whether a write would go out at once."""
        return False

    def write_chunk(self, data: bytes) -> None:
        """Adds to a chunked reply whose headers have gone out, while `is_keeping_up`."""
        raise NotImplementedError

    def on_body_taken(self, num_bytes: int) -> None:
        """So much of a body is now charged to its request."""

    def abort(self) -> None:
        """Breaks off a reply. An ASGI server does that to one that is left unfinished."""
