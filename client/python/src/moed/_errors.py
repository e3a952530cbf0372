"""libmoe's errno values as exceptions."""

import enum
import errno


class Reason(enum.IntEnum):
    """Tells apart the uses of one errno, as `enum moe_reason` does."""

    NONE = 0
    NO_DAEMON = 1
    NO_MODEL = 2
    NO_LAYER = 3
    NO_ADAPTER = 4
    NO_RESOURCE = 5
    STALE_MODEL = 6
    STALE_ADAPTER = 7
    DEADLINE = 8
    LATE_INPUT = 9
    BAD_ID = 10
    CONNECTION_LIMIT = 11
    DAEMON_LIMIT = 12
    NO_PATH = 13


class Error(OSError):
    """A failure of the daemon or of libmoe. `errno` is libmoe's code, and the text is the daemon's own message."""

    reason: Reason = Reason.NONE

    def __str__(self) -> str:
        return self.strerror or super().__str__()


class DisconnectedError(Error, ConnectionError):
    """No daemon is there, or it went away and did not come back in time."""


class InvalidError(Error, ValueError):
    """A shape, dtype, id or option is wrong."""


class NotFoundError(Error):
    """The daemon has no such model, layer or adapter."""


class UnsupportedError(Error):
    """moed cannot do this, or not in this build."""


class WrongWeightsError(Error):
    """The daemon holds other weights, or computes with them otherwise, than the caller expects."""


class OverloadedError(Error):
    """The daemon has too much to do. Try again later."""


class DeadlineError(Error):
    """The request's deadline passed before all its rows had started."""


class CancelledError(Error):
    """The request was cancelled."""


class NoAnswerError(Error, TimeoutError):
    """A wait ran out. A future is still in flight, and can be waited for again."""


_CLASSES: dict[int, type[Error]] = {
    errno.EAGAIN: OverloadedError,
    errno.ECANCELED: CancelledError,
    errno.ECONNREFUSED: DisconnectedError,
    errno.ECONNRESET: DisconnectedError,
    errno.EINVAL: InvalidError,
    errno.ENOENT: NotFoundError,
    errno.ENOTRECOVERABLE: DisconnectedError,
    errno.ENOTSUP: UnsupportedError,
    errno.ERANGE: InvalidError,
    errno.ESHUTDOWN: DisconnectedError,
    errno.ESTALE: WrongWeightsError,
    errno.ETIME: DeadlineError,
    errno.ETIMEDOUT: NoAnswerError,
}


def error(code: int, message: str, reason: Reason = Reason.NONE) -> Error:
    failure = _CLASSES.get(code, Error)(code, message)
    failure.reason = reason
    return failure


def invalid(message: str) -> Error:
    return error(errno.EINVAL, message)


def unsupported(message: str) -> Error:
    return error(errno.ENOTSUP, message)


def wrong_weights(message: str, reason: Reason = Reason.NONE) -> Error:
    return error(errno.ESTALE, message, reason)
