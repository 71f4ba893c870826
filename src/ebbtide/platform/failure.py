"""An error on its way to another process."""

from typing import Self

import msgspec

from ebbtide.types import errors


class Failure(msgspec.Struct, array_like=True):
    """One of the errors in `types.errors`, as data."""

    kind: str
    message: str
    param: str | None = None  # of an InvalidRequestError

    @classmethod
    def of(cls, error: Exception) -> Self:
        known = (kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        return cls(next(known, type(error)).__name__, str(error), getattr(error, "param", None))

    def to_error(self) -> errors.EbbtideError:
        if self.param is not None:
            return errors.InvalidRequestError(self.message, self.param)
        kinds = {kind.__name__: kind for kind in errors.EbbtideError.__subclasses__()}
        return kinds.get(self.kind, errors.EbbtideError)(self.message)
