"""Uses the console as a browser without scripts would: by reading its pages and sending their forms."""

import html
import re
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import urljoin

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

import undodb
from tests.support.cli_harness import SHOP
from undodb.console import create_app

PREFIX = "/admin/undo"


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


@dataclass
class Page:
    client: TestClient
    response: object

    @property
    def status(self):
        return self.response.status_code

    @property
    def html(self):
        return self.response.text

    @property
    def text(self):
        return words(self.html.partition("<main")[2].partition("</main>")[0])

    @property
    def handles(self):
        """Of the actions that it lists."""
        return re.findall(r'class="headline" href="[^"]*/actions/([^"]*)"', self.html)

    @property
    def buttons(self):
        return [words(label) for label in re.findall(r"<button[^>]*>(.*?)</button>", self.html, re.DOTALL)]

    def form(self, label):
        """The address and the fields that the first button with this label sends."""
        for action, body in re.findall(
            r'<form[^>]* action="([^"]*)"[^>]*>(.*?)</form>', self.html, re.DOTALL
        ):
            for attributes, text in re.findall(r"<button([^>]*)>(.*?)</button>", body, re.DOTALL):
                if words(text) == label:
                    controls = "".join([*re.findall(r"<input[^>]*>", body), attributes])
                    fields = re.findall(r'name="(\w+)" value="([^"]*)"', controls)
                    return html.unescape(action), {name: html.unescape(item) for name, item in fields}
        raise AssertionError(f"No button {label} among {self.buttons} in: {self.text}")

    def press(self, label, **typed):
        address, fields = self.form(label)
        return Page(self.client, self.client.post(address, data=fields | typed))

    def follow(self, label):
        links = re.findall(r'<a [^>]*href="([^"]*)"[^>]*>(.*?)</a>', self.html, re.DOTALL)
        addresses = [address for address, text in links if words(text) == label]
        assert addresses, self.text
        return Page(
            self.client, self.client.get(urljoin(str(self.response.url), html.unescape(addresses[0])))
        )


class Console:
    """A console that is mounted in another app, where `person` is signed in."""

    def __init__(self, dsn, person="alice"):
        self.client = TestClient(Starlette(routes=[Mount(PREFIX, create_app(dsn, user=lambda _: person))]))

    def get(self, path="/", **query):
        return Page(self.client, self.client.get(PREFIX + path, params=query or None))

    def action(self, handle, **query):
        return self.get(f"/actions/{handle}", **query)


@undodb.tool(tier="compensable", hold=timedelta(hours=1))
def post_letter(to: str) -> None:
    raise AssertionError("A held call was made.")


@undodb.tool(tier="compensable", compensate=lambda call: None)
def ring_warehouse(about: str) -> None:
    raise TimeoutError("no answer")


def hold(dsn, statement="DELETE FROM events", params=None):
    """The id of the request that an agent's statement leads to."""
    with (
        undodb.connect(dsn, actor="bot", autocommit=True) as conn,
        pytest.raises(undodb.ApprovalRequired) as held,
    ):
        conn.execute(statement, params)
    return held.value.request.id


@pytest.fixture
def dsn(installed):
    return installed(SHOP, exclude=("events",))


@pytest.fixture
def console(dsn):
    return Console(dsn)
