"""The engine's loop in a child process: loading its models, and its end of the parent's socket."""

import logging
import select
import socket
from collections.abc import Callable, Sequence

from ebbtide.engine_core.core import EngineCore
from ebbtide.engine_core.core_loop import CoreLoop
from ebbtide.engine_core.messages import LOAD_CALL, Command, EngineCoreOutputs, UtilityCall
from ebbtide.engine_core.process import ChildArguments
from ebbtide.models.build import fetch_model
from ebbtide.platform.channel import Channel, typed_arguments
from ebbtide.platform.failure import Failure
from ebbtide.platform.system import keep_heaps_trimmable
from ebbtide.types.errors import EbbtideError

_LAST_WORDS_SECONDS = 5.0
_MOST_UNSENT_BYTES = 1 << 20  # past this, steps wait for the parent to read their outputs

logger = logging.getLogger(__name__)


class SocketTransport:
    """A `Transport`."""

    def __init__(self, sock: socket.socket) -> None:
        self._channel: Channel[Command] = Channel(sock, Command)  # type: ignore[arg-type]
        self._poll = select.poll()
        self.read_progress: Callable[[], int | None] = lambda: None  # the loop's, once it runs

    def serve(self, launch: ChildArguments) -> int:
        """Returns the exit status, once the parent has gone or the engine has failed."""
        models = launch.models
        try:
            # Before any download, which would be in vain if the device is missing.
            core = EngineCore.for_models(
                list(models.values()),
                launch.process,
                serving=launch.serving,
                interactive=launch.interactive,
            )
            located = {name: (each, fetch_model(each.model)) for name, each in models.items()}
            loop = CoreLoop(core, self)
            loop.answer(LOAD_CALL, core.add_models(located))
            keep_heaps_trimmable()
            self.read_progress = loop.read_progress
            try:
                loop.run()
            except EOFError:
                core.close()  # which finishes the prefixes in a folder, if the parent waits for it
                raise
        except EOFError:
            return 0
        except (EbbtideError, OSError) as error:
            failure = Failure.of(error)
        except MemoryError:
            failure = Failure("", "out of memory. Lower --memory-limit.")
        except Exception as error:
            logger.exception("The engine failed.")
            failure = Failure("", f"{type(error).__name__}; see the log.")
        self._channel.socket.settimeout(_LAST_WORDS_SECONDS)
        self.send(EngineCoreOutputs(fatal=failure))
        return 1

    @property
    def is_congested(self) -> bool:
        return self._channel.num_unsent_bytes > _MOST_UNSENT_BYTES

    def receive(self, timeout: float) -> Sequence[Command]:
        if timeout > 0:
            events = select.POLLIN | (select.POLLOUT if self._channel.num_unsent_bytes else 0)
            self._poll.register(self._channel.socket, events)
            self._poll.poll(timeout * 1000)
        self._channel.flush()
        return self._channel.receive()

    def arguments_of(self, call: UtilityCall) -> Sequence[object]:
        return typed_arguments(getattr(EngineCore, call.method), call.args)

    def send(self, outputs: EngineCoreOutputs) -> None:
        self._channel.send(outputs)
        self._channel.flush()
