"""Speaks the Postgres protocol by hand, with none of the proxy's code."""

import os
import socket
import struct

import psycopg


def message(kind, body=b""):
    return kind.encode() + struct.pack("!I", len(body) + 4) + body


def _text(text):
    return text.encode() + b"\0"


def query(text):
    return message("Q", _text(text))


def parse(text, name="", types=()):
    return message("P", _text(name) + _text(text) + struct.pack(f"!H{len(types)}I", len(types), *types))


def bind(*values, statement="", portal="", formats=(), results=()):
    def counted(numbers):
        return struct.pack(f"!H{len(numbers)}H", len(numbers), *numbers)

    sized = b"".join(b"\xff" * 4 if each is None else struct.pack("!i", len(each)) + each for each in values)
    arguments = counted(formats) + struct.pack("!H", len(values)) + sized + counted(results)
    return message("B", _text(portal) + _text(statement) + arguments)


def describe(what="P", name=""):
    return message("D", what.encode() + _text(name))


def execute(portal="", rows=0):
    return message("E", _text(portal) + struct.pack("!i", rows))


def close(what, name):
    return message("C", what.encode() + _text(name))


def step(text, *values):
    """One statement as libpq sends it, without the Sync."""
    return parse(text) + bind(*values) + describe() + execute()


SYNC, FLUSH, COPY_DONE = message("S"), message("H"), message("c")


class Wire:
    """libpq logs in, and then leaves the socket to this."""

    def __init__(self, dsn):
        self._login = psycopg.connect(dsn, sslmode="disable")
        self.socket = socket.socket(fileno=os.dup(self._login.fileno()))
        self.socket.settimeout(60)
        self._stream = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._login.close()
        self._stream.close()
        self.socket.close()

    def send(self, *messages):
        self.socket.sendall(b"".join(messages))

    def replies(self, until=None):
        """Up to a message of one of these types, or to the end. Errors and notices come as their fields."""
        found = []
        while len(header := self._stream.read(5)) == 5:
            kind, body = chr(header[0]), self._stream.read(int.from_bytes(header[1:]) - 4)
            if kind in "EN":
                body = {chr(each[0]): each[1:].decode(errors="replace") for each in body.split(b"\0") if each}
            found.append((kind, body))
            if until and kind in until:
                break
        return found

    def ask(self, *messages, until="Z"):
        self.send(*messages)
        return self.replies(until)


def sqlstates(replies):
    return [body["C"] for kind, body in replies if kind == "E"]
