"""A real mail server and a real webhook on loopback, which keep what they are sent."""

import asyncio
import email
import email.policy
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from aiosmtpd.smtp import SMTP

HOST = "127.0.0.1"


@contextmanager
def mail_server():
    """Yields its Apprise `url`, its `port`, and `messages`, each the subject and then the text."""
    inbox = SimpleNamespace(messages=[])

    class Handler:
        async def handle_DATA(self, _server, _session, envelope):  # noqa: N802
            message = email.message_from_bytes(envelope.content, policy=email.policy.default)
            inbox.messages.append(f"{message['subject']}\n{message.get_body(['plain']).get_content()}")
            return "250 OK"

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    listening = loop.create_server(lambda: SMTP(Handler(), hostname=HOST, loop=loop), HOST, 0)
    server = asyncio.run_coroutine_threadsafe(listening, loop).result()
    inbox.port = server.sockets[0].getsockname()[1]
    inbox.url = f"mailto://{HOST}:{inbox.port}?smtp={HOST}&from=undodb@example.com&to=alice@example.com"
    try:
        yield inbox
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        loop.close()


@contextmanager
def webhook():
    """Yields its `url`, `messages` and `attempts`. It answers with `status` while `is_open` is set."""
    hook = SimpleNamespace(messages=[], attempts=0, status=200, is_open=threading.Event())
    hook.is_open.set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = json.loads(self.rfile.read(int(self.headers["content-length"])))
            status, is_answered = hook.status, hook.is_open.is_set()
            hook.attempts += 1
            if not is_answered:
                hook.is_open.wait()
                return
            if status == 200:
                hook.messages.append(f"{sent['title']}\n{sent['message']}")
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        hook.url = f"json://{HOST}:{server.server_port}/hook?rto=50"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield hook
        finally:
            hook.is_open.set()
            server.shutdown()
