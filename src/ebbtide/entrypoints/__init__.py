"""vLLM's module paths, for `python -m` and for imports. Each hands over to its counterpart here."""

import sys
from typing import NoReturn

from ebbtide.cli import main


def run_as(*command: str) -> NoReturn:
    """Runs `ebbtide COMMAND` with this process's arguments, as the whole program."""
    sys.argv[1:1] = command
    sys.exit(main())
