"""Errors that a user can mend. Each message is one line that names the cause."""


class UsageError(ValueError):
    """A bad argument, setting or request."""


class CheckpointError(UsageError):
    """A checkpoint that is missing, damaged, unsupported or made for another target."""


class BackendError(UsageError):
    """An attention backend that cannot run this model on this device."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut to fit one of our messages."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
