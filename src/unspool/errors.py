"""The mistakes of a caller or a backend. Nothing that a model writes raises; that becomes a `Problem`."""


class UnspoolError(Exception):
    """The base of every error that unspool raises on purpose."""


class InputError(UnspoolError, ValueError):
    """An argument is wrong, or a method was called out of turn."""


class RequestError(InputError):
    """A field of an OpenAI request is wrong; `param` names it. `code` is OpenAI's for the fault, if it has one."""

    def __init__(self, message: str, param: str | None = None, *, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class BackendError(UnspoolError):
    """The backend failed, or its output ended too soon. `status` is the HTTP status that fits."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status


class LoadError(UnspoolError):
    """A tokenizer or a model's configuration cannot be found or read."""


class FormatError(UnspoolError, ValueError):
    """A format is unknown, or its definition is wrong."""


class TemplateError(UnspoolError):
    """A chat template cannot be rendered, or what it renders cannot be read back."""


class UnspoolWarning(UserWarning):
    """The call goes on, but probably not as the caller meant."""
