"""The places that messages go to, through Apprise."""

import hashlib
from collections.abc import Iterable

from apprise import Apprise, NotifyBase, NotifyFormat, NotifyType

from undodb._shared.problems import BadInput, Problem
from undodb.notify.messages import Message


class NotSent(Problem):
    """The service could not be reached, or refused the message."""


class Channel:
    """A URL holds secrets, so the database knows a channel by a digest, and the log by its service."""

    def __init__(self, service: NotifyBase) -> None:
        self.id = hashlib.sha256(service.url().encode()).hexdigest()  # type: ignore[no-untyped-call]
        self.name = f"{service.service_name}-{self.id[:6]}"
        self._apprise = Apprise(service)

    def send(self, message: Message) -> None:
        result = self._apprise.notify(message.body, message.title, NotifyType.WARNING, NotifyFormat.TEXT)
        with result:
            if not result:
                raise NotSent(" ".join(entry.message for entry in result.logs()) or "It gave no reason.")


def from_urls(urls: Iterable[str]) -> list[Channel]:
    """Each text is one URL, or several with spaces or commas between them."""
    channels: list[Channel] = []
    for number, url in enumerate(urls, 1):
        found = Apprise()
        if not found.add(url.strip()):
            raise BadInput(
                f"Notification URL number {number} is not one that Apprise can use. Write it as in "
                "mailto://user:password@example.com, slack://TOKEN_A/TOKEN_B/TOKEN_C or jsons://example.com/hook."
            )
        channels.extend(map(Channel, found))
    return list({channel.id: channel for channel in channels}.values())
