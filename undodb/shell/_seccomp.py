"""A system-call filter that leaves a command only the sockets that its empty network namespace confines.

A read-only mount does not stop a connection to a Unix socket on it, such as Docker's or Postgres's.
"""

import errno
import platform
import socket
import struct
from typing import NamedTuple

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24  # offsets in struct seccomp_data
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_X32_CALLS = 0x40000000
_IO_URING_SETUP = 425  # It could open sockets unseen.
_AF_NETLINK = 16
_SOCKET_TYPE = 0xF


class _Machine(NamedTuple):
    architecture: int
    socket: int
    socketpair: int


_MACHINES = {"x86_64": _Machine(0xC000003E, 41, 53), "aarch64": _Machine(0xC00000B7, 198, 199)}


def program() -> bytes | None:
    """In classic BPF, as `bwrap --seccomp` takes it. None on a machine whose call numbers are not known."""
    if (machine := _MACHINES.get(platform.machine())) is None:
        return None
    unknown, denied = _step(_RETURN, _FAIL_WITH | errno.ENOSYS), _step(_RETURN, _FAIL_WITH | errno.EACCES)
    allowed = _step(_RETURN, _ALLOW)

    def only(*values: int) -> bytes:
        return b"".join(_when(_IF_EQUAL, value, allowed) for value in values) + denied

    families = _step(_LOAD, _FIRST_ARGUMENT) + only(socket.AF_INET, socket.AF_INET6, _AF_NETLINK)
    # Programs use pairs as pipes. One of datagrams could also send to a path.
    pairs = _step(_LOAD, _SECOND_ARGUMENT) + _step(_AND, _SOCKET_TYPE)
    pairs += only(socket.SOCK_STREAM, socket.SOCK_SEQPACKET)
    native = b"".join(
        [
            _step(_LOAD, _NUMBER),
            _when(_IF_AT_LEAST, _X32_CALLS, unknown),
            _when(_IF_EQUAL, _IO_URING_SETUP, unknown),
            _when(_IF_EQUAL, machine.socket, families),
            _when(_IF_EQUAL, machine.socketpair, pairs),
            allowed,
        ]
    )
    return _step(_LOAD, _ARCHITECTURE) + _when(_IF_EQUAL, machine.architecture, native) + unknown


def _step(code: int, value: int, skip_if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", code, 0, skip_if_false, value)


def _when(test: int, value: int, then: bytes) -> bytes:
    return _step(test, value, len(then) // 8) + then
