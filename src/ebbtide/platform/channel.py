"""Typed msgpack messages over a socket, with neither side ever waiting for the other."""

import functools
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, get_type_hints

import msgspec
import numpy as np

from ebbtide.types.errors import InvalidRequestError

Incoming = TypeVar("Incoming")

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 16
_BATCH_BYTES = 1 << 18  # `receive` stops reading here, once it has a whole message
_DTYPES = tuple(map(np.dtype, (np.int32, np.int64, np.bool_)))  # by msgpack extension code


def _pack_array(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return msgspec.msgpack.Ext(_DTYPES.index(value.dtype), value.tobytes())
    raise NotImplementedError(f"cannot send a {type(value).__name__}")


def _unpack_array(code: int, data: memoryview) -> Any:
    return np.frombuffer(data, _DTYPES[code]).copy()


def typed_arguments(method: Callable[..., object], values: Sequence[object]) -> list[object]:
    """Gives the values of a call that came as plain data the types that an unbound method takes."""
    args = []
    for value, (name, kind) in zip(values, _parameters(method), strict=False):
        try:
            args.append(msgspec.convert(value, kind, dec_hook=lambda _, array: array))
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"{name}: {error}.", name) from None
    return args


@functools.cache
def _parameters(method: Callable[..., object]) -> list[tuple[str, Any]]:
    return [(name, kind) for name, kind in get_type_hints(method).items() if name != "return"]


class Channel(Generic[Incoming]):
    """One end of a socket pair. Its owner waits for the socket and calls `flush` and `receive`."""

    def __init__(self, sock: socket.socket, incoming: type[Incoming]) -> None:
        sock.setblocking(False)
        self.socket = sock
        self._encoder = msgspec.msgpack.Encoder(enc_hook=_pack_array)
        self._decoder = msgspec.msgpack.Decoder(
            incoming, ext_hook=_unpack_array, dec_hook=lambda _, array: array
        )
        self._unsent = bytearray()
        self._unread = bytearray()

    @property
    def num_unsent_bytes(self) -> int:
        return len(self._unsent)

    def send(self, message: object) -> None:
        """Queues the message for `flush`."""
        payload = self._encoder.encode(message)
        self._unsent += _LENGTH.pack(len(payload))
        self._unsent += payload

    def flush(self) -> None:
        """Writes as much as the socket takes now."""
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent)]
        except (BlockingIOError, TimeoutError):
            pass
        except OSError:
            self._unsent.clear()  # `receive` reports the end, after the other side's last words

    def receive(self) -> list[Incoming]:
        """The next whole messages, if any have arrived. Raises EOFError once none ever will."""
        ended = self._read_what_has_arrived()
        messages = []
        while end := self._end_of_first_message():
            messages.append(self._decoder.decode(self._unread[_LENGTH.size : end]))
            del self._unread[:end]
        if ended and not messages:
            raise EOFError
        return messages

    def _end_of_first_message(self) -> int:
        """0 unless all of it has been read."""
        if len(self._unread) < _LENGTH.size:
            return 0
        end: int = _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]
        return end if end <= len(self._unread) else 0

    def _read_what_has_arrived(self) -> bool:
        """Returns whether the other side has closed."""
        try:
            while data := self.socket.recv(_READ_BYTES):
                self._unread += data
                if len(self._unread) >= _BATCH_BYTES and self._end_of_first_message():
                    return False
        except BlockingIOError:
            return False
        except OSError:  # a reset, or a machine that no longer answers
            pass
        return True
