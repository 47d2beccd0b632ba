"""A TCP relay on loopback: one lasting address for a server, and a cable that can be stalled or cut."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from undodb.admin.server import HOST


class Relay:
    def __init__(self, target_port: int) -> None:
        self.target_port = target_port
        self._listener = socket.create_server((HOST, 0))
        self.port: int = self._listener.getsockname()[1]
        self._sockets: set[socket.socket] = set()
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def stalled(self) -> Iterator[None]:
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    def cut(self) -> None:
        """Drop every connection, with whatever is on its way."""
        _shut(*self._sockets)

    def close(self) -> None:
        _shut(self._listener, *self._sockets)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near: socket.socket) -> None:
        with suppress(OSError), near, socket.create_connection((HOST, self.target_port)) as far:
            self._sockets |= {near, far}
            replies = threading.Thread(target=self._pump, args=(far, near), daemon=True)
            replies.start()
            self._pump(near, far)
            replies.join()
            self._sockets -= {near, far}

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                self._flowing.wait()
                sink.sendall(data)
        _shut(source, sink)


def _shut(*sockets: socket.socket) -> None:
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
