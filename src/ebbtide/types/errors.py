"""Errors whose message is one line for the user: what was wrong, its value, and what to do."""


class EbbtideError(Exception):
    """The command line prints these without a traceback. Any other exception is a bug."""


class SettingsError(EbbtideError, ValueError):
    """A flag, keyword or config file that is wrong, or that asks for what cannot be had."""


class ModelLoadError(EbbtideError, ValueError):
    """A model that cannot be found, read or run."""


class WeightsReadError(ModelLoadError):
    """A loaded model could not read the rows that a step needs from a table in its file."""


class InvalidRequestError(EbbtideError, ValueError):
    """A request that is refused before it is queued. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLongError(InvalidRequestError):
    """Agents shorten their history when they get this in their protocol's form."""

    def __init__(self, message: str, num_tokens: int, max_tokens: int) -> None:
        super().__init__(message, "prompt")
        self.num_tokens = num_tokens  # of a very long text, an estimate
        self.max_tokens = max_tokens

    def __reduce__(self) -> tuple[type, tuple[str, int, int]]:
        return type(self), (str(self), self.num_tokens, self.max_tokens)


class OverloadedError(EbbtideError, RuntimeError):
    """A request that there is no room to queue now. The same request may succeed later."""


class EngineDeadError(EbbtideError, RuntimeError):
    """The engine has stopped, and takes no more requests."""
