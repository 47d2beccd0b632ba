"""A socket that carries messages, to the client or to the server."""

import select
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress

from undodb.drivers.proxy.messages import HEADER, Fatal, Violation

# At least one TLS record, so that nothing stays decrypted and unread where poll cannot see it.
CHUNK = 65536
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_LINGER_SECONDS = 2


class Closed(Exception):
    """The other side has gone."""

    def __init__(self, channel: "Channel") -> None:
        self.channel = channel


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setblocking(False)
        self.socket = sock
        self.buffer, self.at = b"", 0
        """What has arrived, and how much of it has been read."""
        self.patience: float | None = None
        """The seconds that one wait may take."""
        self.deadline: float | None = None
        self._written = bytearray()
        self._unsent: bytes | bytearray | memoryview = b""
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)

    def start_tls(self, context: ssl.SSLContext, host: str | None) -> None:
        """As a client of `host`, or as a server if that is None."""
        if self.at < len(self.buffer):
            raise Violation("unencrypted data after a request for TLS")
        self.socket.settimeout(self._seconds_left())
        self.socket = context.wrap_socket(self.socket, server_side=host is None, server_hostname=host)
        self.socket.setblocking(False)

    def _seconds_left(self) -> float | None:
        return self.patience if self.deadline is None else max(self.deadline - time.monotonic(), 0.001)

    def wait(self, poll: "select.poll") -> list[tuple[int, int]]:
        seconds = self._seconds_left()
        if events := poll.poll(seconds and seconds * 1000):
            return events
        if self.deadline is not None:
            raise Fatal("57014", "The login took too long. Connect again.")
        raise Fatal("57P05", f"The connection was idle for {seconds:g} s, the proxy's limit. Connect again.")

    def receive(self) -> None:
        """Wait for more, and meanwhile send what is unsent, lest each side wait for the other to read."""
        while True:
            if not self._unsent:
                self.wait(self._readable)
            elif not self.push():
                continue
            if self.take_arrived():
                return

    def take_arrived(self) -> bool:
        try:
            data = self.socket.recv(CHUNK)
        except _NOT_NOW:
            return False
        except OSError:
            raise Closed(self) from None
        if not data:
            raise Closed(self)
        self.buffer, self.at = self.buffer[self.at :] + data, 0
        return True

    def next_kind(self, *, wait: bool = True) -> int | None:
        """The next message's type, without reading it."""
        if wait and self.at == len(self.buffer):
            self.receive()
        return self.buffer[self.at] if self.at < len(self.buffer) else None

    def header(self) -> tuple[int, int]:
        """Start on the next message. Returns its type and the size of its body."""
        while len(self.buffer) - self.at < 5:
            self.receive()
        kind, length = HEADER.unpack_from(self.buffer, self.at)
        if length < 4:
            raise Violation("a message of impossible length")
        self.at += 5
        return kind, length - 4

    def read(self, size: int) -> bytes:
        if (end := self.at + size) > len(self.buffer):
            return b"".join(self.pieces(size))
        data, self.at = self.buffer[self.at : end], end
        return data

    def pieces(self, size: int) -> Iterator[bytes]:
        while size:
            if self.at == len(self.buffer):
                self.receive()
            piece = self.buffer[self.at : self.at + size]
            self.at, size = self.at + len(piece), size - len(piece)
            yield piece

    def message(self, longest: int) -> tuple[int, bytes]:
        buffer, start = self.buffer, self.at + 5
        if start <= (arrived := len(buffer)):  # The usual case: all of it is here.
            kind, length = HEADER.unpack_from(buffer, self.at)
            if start <= (end := start + length - 4) <= arrived and length - 4 <= longest:
                self.at = end
                return kind, buffer[start:end]
        kind, size = self.header()
        if size > longest:
            raise Fatal(
                "54000",
                f"A message of {size:,} bytes is past the proxy's limit of {longest:,}. "
                "Send it in smaller pieces, or use COPY.",
            )
        return kind, self.read(size)

    def write(self, data: bytes) -> None:
        """It is sent at the next flush, or once enough has gathered."""
        self._written += data
        if len(self._written) > CHUNK:
            self.flush()

    def flush(self) -> None:
        if self._written:
            data, self._written = self._written, bytearray()
            self.start_sending(data)
        while self._unsent:
            self.push(heeds_input=False)

    def start_sending(self, data: bytes | bytearray) -> None:
        """What the socket does not take at once goes out during `receive`, `push` or `flush`."""
        self._unsent = bytes(self._unsent) + data if self._unsent else data
        self._send_some()

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent)

    def push(self, *, heeds_input: bool = True) -> bool:
        """Wait until more can be sent, and send it. Returns True, sooner, if there is something to read."""
        poll = select.poll()
        poll.register(self.socket, select.POLLOUT | (select.POLLIN if heeds_input else 0))
        [(_, events)] = self.wait(poll)
        if events & select.POLLIN:
            return True
        self._send_some()
        return False

    def _send_some(self) -> None:
        try:
            sent = self.socket.send(self._unsent)
        except _NOT_NOW:
            return
        except OSError:
            raise Closed(self) from None
        self._unsent = b"" if sent == len(self._unsent) else memoryview(self._unsent)[sent:]

    def shut(self, how: int) -> None:
        """Safe from another thread. A TLS socket's own `shutdown` would go on unencrypted."""
        with suppress(OSError):
            socket.socket.shutdown(self.socket, how)

    def close(self, last_words: bytes = b"") -> None:
        """Waits briefly for the other side to close, since unread input would turn this into a reset."""
        self.deadline = deadline = time.monotonic() + _LINGER_SECONDS
        with suppress(Closed, Fatal):
            self.write(last_words)
            self.flush()
            self.shut(socket.SHUT_WR)
            while time.monotonic() < deadline:
                self.at = len(self.buffer)
                self.receive()
        self.socket.close()


def either(one: Channel, other: Channel) -> "select.poll":
    """For `wait`, which then returns when either has something to read."""
    poll = select.poll()
    for channel in (one, other):
        poll.register(channel.socket, select.POLLIN)
    return poll
