"""A real mail server and a real webhook on loopback, which keep what they are sent."""

import asyncio
import email
import email.policy
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.smtp import SMTP, Envelope

HOST = "127.0.0.1"


@dataclass
class Mailbox:
    port: int = 0
    messages: list[str] = field(default_factory=list)
    """Each is its subject, and then its text."""

    @property
    def url(self) -> str:
        return f"mailto://{HOST}:{self.port}?smtp={HOST}&from=undodb@example.com&to=alice@example.com"

    async def handle_DATA(self, _server: SMTP, _session: object, envelope: Envelope) -> str:  # noqa: N802
        message = email.message_from_bytes(envelope.original_content or b"", policy=email.policy.default)
        self.messages.append(f"{message['subject']}\n{message.get_content()}")
        return "250 OK"


@dataclass
class Webhook:
    url: str = ""
    messages: list[str] = field(default_factory=list)
    attempts: int = 0
    status: int = 200
    is_open: threading.Event = field(default_factory=threading.Event)
    """While this is clear, a request gets no answer."""


@contextmanager
def mail_server() -> Iterator[Mailbox]:
    mailbox, loop = Mailbox(), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    listening = loop.create_server(lambda: SMTP(mailbox, hostname=HOST, loop=loop), HOST, 0)
    server = asyncio.run_coroutine_threadsafe(listening, loop).result()
    mailbox.port = server.sockets[0].getsockname()[1]
    try:
        yield mailbox
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        loop.close()


@contextmanager
def webhook() -> Iterator[Webhook]:
    hook = Webhook()
    hook.is_open.set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            sent = json.loads(self.rfile.read(int(self.headers["content-length"])))
            is_answered = hook.is_open.is_set()
            hook.attempts += 1
            if not is_answered:
                hook.is_open.wait()
                return
            if hook.status == 200:
                hook.messages.append(f"{sent['title']}\n{sent['message']}")
            self.send_response(hook.status)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        hook.url = f"json://{HOST}:{server.server_port}/hook?rto=50"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield hook
        finally:
            hook.is_open.set()
            server.shutdown()
