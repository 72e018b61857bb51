"""Failures, told in one line."""


class CommandError(Exception):
    """Something the user can mend. It is shown with no traceback."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def one_line(error: BaseException) -> str:
    """The error's message, or its type if it has none."""
    message = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(message.split()) or type(error).__name__


def describe(error: BaseException) -> str:
    """The error's type and message."""
    return f"{type(error).__name__}: {one_line(error)}"
