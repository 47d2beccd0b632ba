"""Reads one client's messages in turn, and recovers from errors as Postgres does."""

import struct
from collections.abc import Callable

from undodb._postgres import AnyError
from undodb.drivers.proxy import messages
from undodb.drivers.proxy.answers import Answers
from undodb.drivers.proxy.channels import Channel, either
from undodb.drivers.proxy.messages import Violation
from undodb.drivers.proxy.runner import Runner
from undodb.drivers.proxy.statements import Statements
from undodb.gate.guard import Guard

_QUERY, _SYNC, _FUNCTION_CALL, _TERMINATE = b"QSFX"
_ANSWERED_WITH_READY = (_QUERY, _SYNC, _FUNCTION_CALL)
_COPY_MESSAGES = b"dcf"


class Session:
    def __init__(self, client: Channel, runner: Runner, guard: Guard, longest_message: int) -> None:
        self._client, self._runner, self._backend = client, runner, runner.backend
        self._gate = Statements(runner, guard)
        self._longest_message = longest_message
        self._answers = answers = Answers(client, self._backend, self._gate)
        self._handlers = {
            _QUERY: answers.query,
            ord("P"): answers.parse,
            ord("B"): answers.bind,
            ord("D"): answers.describe,
            ord("E"): answers.execute,
            ord("C"): answers.close,
            ord("H"): answers.flush,
            _SYNC: answers.sync,
            _FUNCTION_CALL: answers.function_call,
        }
        self._is_skipping = False
        """After an error, the extended protocol ignores all messages up to the next Sync."""
        self._both = either(client, self._backend.server)
        self.is_busy = False

    def serve(self) -> None:
        """Returns when the client says goodbye."""
        client = self._client
        self._send_ready()
        while True:
            if client.at == len(client.buffer):
                self._await_client()
            if handle := self._handlers.get(kind := client.buffer[client.at]):
                _, body = client.message(self._longest_message)
                if kind == _SYNC or not self._is_skipping:
                    self._answer(handle, kind, body)
            elif kind == _TERMINATE:
                return
            elif kind in _COPY_MESSAGES:  # what is left of a COPY that has failed
                for _ in client.pieces(client.header()[1]):
                    pass
            else:
                raise Violation(f"a message of the unknown type {chr(kind)!r}")

    def _await_client(self) -> None:
        """Notifications are passed on meanwhile."""
        client, backend = self._client, self._backend
        self.is_busy = False
        while True:
            events = client.wait(self._both) if backend.server.at == len(backend.server.buffer) else ()
            if len(events) != 1 or events[0][0] != client.socket.fileno():
                backend.take_arrived()
                client.flush()
            if client.take_arrived():
                self.is_busy, self._runner.is_cancelled = True, False
                return

    def _answer(self, handle: Callable[[bytes], None], kind: int, body: bytes) -> None:
        try:
            handle(body)
        except struct.error:
            raise Violation(f"a malformed message of type {chr(kind)!r}") from None
        except AnyError as error:
            self._gate.fail()
            self._client.write(messages.report(b"E", messages.fields_of(error, self._backend._encoding)))
            self._is_skipping = kind not in _ANSWERED_WITH_READY
            if self._is_skipping:
                self._client.flush()
        if kind in _ANSWERED_WITH_READY:
            self._send_ready()

    def _send_ready(self) -> None:
        self._is_skipping = self._runner.is_cancelled = False
        self._answers.send_ready()
