"""COPY FROM STDIN: passes the client's data to the server as it arrives."""

from undodb._postgres import AnyError
from undodb.drivers.proxy import messages
from undodb.drivers.proxy.backend import Backend
from undodb.drivers.proxy.channels import CHUNK, Channel, either
from undodb.drivers.proxy.messages import Violation, message
from undodb.drivers.proxy.output import Result
from undodb.gate.wire import Command

_DATA, _DONE, _FAIL, _READY_FOR_DATA = b"dcfG"
_IGNORED = b"SH"  # Sync and Flush, which a client may have sent before it knew that this is a COPY.
_LONGEST_REASON = 10_000


def copy_in(client: Channel, backend: Backend, command: Command) -> Result:
    server, encoder = backend.server, backend.encoder
    starting = [*encoder.start(), encoder.clients(command, command.origin, may_suspend=False), messages.FLUSH]
    server.start_sending(b"".join(starting))
    try:
        _relay_start(client, backend, command)
        ending = _relay_data(client, backend)
    except AnyError as error:
        server.start_sending(messages.SYNC)
        backend.skip_to_ready(error)
        raise
    server.start_sending(ending + messages.SYNC)
    [result] = backend.results([command])
    result.wants_description = False
    return result


def _relay_start(client: Channel, backend: Backend, command: Command) -> None:
    kind = None
    while kind != _READY_FOR_DATA:
        kind, body = backend.server.message(1 << 30)
        whole = message(bytes([kind]), body)
        if kind == _READY_FOR_DATA or (whole == messages.NO_DATA and command.origin.wants_description):
            client.write(whole)
        elif kind not in b"123n":
            backend.take_unasked(kind, whole)
    client.flush()


def _relay_data(client: Channel, backend: Backend) -> bytes:
    """Returns the message with which the client ended it."""
    gathered = bytearray()
    both = either(client, backend.server)

    def pass_on() -> None:
        if gathered:
            backend.server.start_sending(message(b"d", bytes(gathered)))
            gathered.clear()
        backend.take_arrived()  # A trigger's notices, or the error that ends it.
        while backend.server.is_sending:
            if backend.server.push():
                backend.take_arrived()

    while True:
        while client.next_kind(wait=False) is None:
            pass_on()
            client.flush()
            client.wait(both)
            client.take_arrived()
        kind, size = client.header()
        if kind == _DATA:
            pieces = client.pieces(size)
            try:
                for piece in pieces:
                    gathered += piece
                    if len(gathered) >= CHUNK:
                        pass_on()
            finally:
                for _ in pieces:  # After an error, the session reads on from the next message.
                    pass
        elif kind not in (_DONE, _FAIL, *_IGNORED) or size > _LONGEST_REASON:
            raise Violation(f"a message of type {chr(kind)!r} during COPY")
        else:
            body = client.read(size)
            if kind not in _IGNORED:
                return message(b"d", bytes(gathered)) + message(bytes([kind]), body)
