"""What a tool's error says about whether its call happened."""

import concurrent.futures
import socket
import ssl
from collections.abc import Iterator

_CUT_OFF = (
    TimeoutError,
    ConnectionResetError,
    ConnectionAbortedError,
    BrokenPipeError,
    EOFError,
    ssl.SSLEOFError,
    concurrent.futures.CancelledError,
)
# Most HTTP, mail and payment clients have classes of their own for these.
_CUT_OFF_NAMES = ("Timeout", "Disconnect", "ProtocolError", "IncompleteRead", "ReadError", "WriteError")
_GATEWAY_STATUSES = (502, 504)


def may_have_gone_through(error: BaseException, ambient: BaseException | None) -> bool:
    """Whether the answer was cut off. `ambient` was being handled before the call, and is no part of it."""
    return not isinstance(error, Exception) or any(map(_is_cut_off, _causes(error, ambient)))


def never_connected(error: BaseException, ambient: BaseException | None) -> bool:
    return any(isinstance(each, ConnectionRefusedError | socket.gaierror) for each in _causes(error, ambient))


def _causes(error: BaseException, ambient: BaseException | None) -> Iterator[BaseException]:
    pending: list[BaseException | None] = [error]
    seen = {id(ambient), id(None)} - {id(error)}
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            pending += [each.__cause__, each.__context__]
            pending += each.exceptions if isinstance(each, BaseExceptionGroup) else []


def _is_cut_off(error: BaseException) -> bool:
    places = (error, getattr(error, "response", None))
    statuses = [
        getattr(place, name, None) for place in places for name in ("status_code", "status", "http_status")
    ]
    return (
        isinstance(error, _CUT_OFF)
        or any(word in type(error).__name__ for word in _CUT_OFF_NAMES)
        or any(status in _GATEWAY_STATUSES for status in statuses)
    )
