"""Carries out the gate's flows on a client's connection to the database."""

import time
from contextlib import closing
from types import GeneratorType
from typing import Any

from undodb._postgres import error_for
from undodb.drivers.proxy.backend import Backend
from undodb.drivers.proxy.channels import Channel, Closed
from undodb.drivers.proxy.messages import Fatal
from undodb.gate.flows import Aside, Callback, Flow, IORequest, Sleep, T
from undodb.gate.wire import Dialogue, Exchange

_MOST_READ_AHEAD = 1 << 20


class Runner:
    def __init__(self, backend: Backend, client: Channel) -> None:
        self.backend, self._client = backend, client
        self.is_cancelled = False
        """A cancel that reaches the server between two round trips is lost there, so it is noted here too."""

    def run(self, flow: Flow[T] | Dialogue[T], on: Backend | None = None) -> T:
        """Run a flow or a dialogue. If either connection is lost it is dropped, and the session ends."""
        on = on or self.backend
        reply: Any = None
        failure = None
        while True:
            try:
                request = flow.send(reply) if failure is None else flow.throw(failure)
            except StopIteration as finished:
                outcome: T = finished.value
                return outcome
            try:
                if isinstance(request, GeneratorType):
                    reply = self.run(request, on)
                elif isinstance(request, Exchange):
                    if self.is_cancelled and any(command.origin for command in request.commands):
                        self._check_cancelled()
                    reply = on.exchange(request)
                else:
                    reply = self._carry_out(request, on)
                failure = None
            except (Fatal, Closed):
                raise
            except Exception as error:
                failure = error

    def _carry_out(self, request: IORequest, on: Backend) -> Any:
        if isinstance(request, Aside):
            return self.run(request.flow(on), on) if on._is_idle else self._aside(request)
        if isinstance(request, Callback):
            return request.function(request.argument)
        assert isinstance(request, Sleep), "only tasks and the wrapper make other requests"
        time.sleep(request.seconds)
        return self.check_still_wanted()

    def _aside(self, request: Aside) -> Any:
        try:
            with closing(Backend(self.backend.upstream, {b"client_encoding": b"UTF8"}, None)) as side:
                return self.run(request.flow(side), side)
        except (Fatal, Closed) as lost:
            if isinstance(lost, Closed) and lost.channel is self._client:
                raise
            reason = str(lost).rstrip(".") if isinstance(lost, Fatal) else "it was lost"
            raise error_for(
                "53000", f"undodb needs a second connection for this: {reason}. Try again."
            ) from None

    def check_still_wanted(self) -> None:
        """A client that has left or cancelled must not have its statement run when a person answers."""
        client = self._client
        while len(client.buffer) < _MOST_READ_AHEAD and client.take_arrived():
            pass
        self._check_cancelled()

    def _check_cancelled(self) -> None:
        if self.is_cancelled:
            self.is_cancelled = False
            raise error_for("57014", "canceling statement due to user request")
