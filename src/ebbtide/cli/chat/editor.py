"""Reads messages from a terminal, with editing, a history, and pasted lines kept together."""

import logging
import os
import select
import sys
from collections.abc import Collection
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output.vt100 import Vt100_Output

logger = logging.getLogger(__name__)

_MAX_HISTORY_BYTES = 1 << 20  # past this, the older half is dropped


class Editor:
    def __init__(self, commands: Collection[str], keeps_history: bool) -> None:
        """Lines that are `commands` are never joined with their neighbours."""
        self._commands = commands
        keys = KeyBindings()
        keys.add(Keys.ControlM)(self._on_enter)
        keys.add(Keys.ControlJ)(self._on_enter)
        keys.add(Keys.Escape, Keys.ControlM)(lambda event: event.current_buffer.insert_text("\n"))
        # Standard output has the model's words only.
        screen = Vt100_Output.from_pty(sys.stderr, os.environ.get("TERM"))
        screen.enable_cpr = False  # the terminal's report of its cursor would look like a paste
        self._session: PromptSession[str] = PromptSession(
            "> ",
            multiline=True,
            prompt_continuation=". ",
            key_bindings=keys,
            history=_stored_history() if keeps_history else InMemoryHistory(),
            enable_suspend=True,
            output=screen,
        )

    def read(self) -> str | None:
        """None at Ctrl-D. Ctrl-C drops what is typed, and raises KeyboardInterrupt."""
        try:
            return self._session.prompt()
        except EOFError:
            return None

    def _on_enter(self, event: KeyPressEvent) -> None:
        buffer, waiting = event.current_buffer, event.key_processor.input_queue
        if event.data == "\r" and waiting and waiting[0].data == "\n":
            waiting.popleft()
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        elif self._is_pasted(buffer.text, "".join(key.data for key in waiting)):
            buffer.insert_text("\n")
        else:
            buffer.text = buffer.text.rstrip("\n")
            buffer.validate_and_handle()

    def _is_pasted(self, before: str, after: str) -> bool:
        """Not every terminal marks a paste. But nobody types more in the instant of an Enter."""
        if not after:
            return bool(select.select([sys.stdin], [], [], 0)[0])
        lines = (before.strip(), after.splitlines()[0].strip())
        return not (after[0] == "\x04" or any(line in self._commands for line in lines))


def _stored_history() -> History:
    """In a file that only its owner can read."""
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    path = Path(os.path.expanduser(state), "ebbtide", "chat_history")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            if file.seek(0, os.SEEK_END) > _MAX_HISTORY_BYTES:
                file.seek(-_MAX_HISTORY_BYTES // 2, os.SEEK_END)
                _, mark, whole_entries = file.read().partition(b"\n# ")
                file.seek(0)
                file.write(mark + whole_entries)
                file.truncate()
    except OSError as error:
        logger.warning("Typed messages will not be kept in %s: %s", path, error.strerror)
        return InMemoryHistory()
    return FileHistory(path)
