"""A model that reads what a task did, and says whether to keep it."""

import math
import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

try:
    import openai
except ImportError as error:
    raise ImportError("undodb.judge needs the openai package. Run: pip install 'undodb[judge]'") from error

from undodb.judge._answer import NoVerdictError, one_line, read_verdict
from undodb.judge._prompt import INSTRUCTIONS, SMALLEST, quote
from undodb.models import TaskReport, Verdict

__all__ = ["OpenAIJudge"]

_OWN_OPTIONS = {"model", "messages", "n", "stream"}


class OpenAIJudge:
    """A task's judge, for any endpoint that serves OpenAI's chat completions.

    Only a whole, well-formed "keep" that arrives within `timeout` seconds keeps the task.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: openai.OpenAI | None = None,
        timeout: float = 60,
        max_retries: int = 2,
        instructions: str = "",
        max_chars: int = 60_000,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if not model:
            raise ValueError("Name the model that judges, as the endpoint knows it.")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        if max_retries < 0:
            raise ValueError(f"max_retries must be 0 or more, not {max_retries!r}.")
        if max_chars < SMALLEST:
            raise ValueError(f"max_chars must be at least {SMALLEST:,}, not {max_chars!r}.")
        if taken := sorted(_OWN_OPTIONS.intersection(options or {})):
            raise ValueError(f"The judge sets {taken[0]!r} itself. Take it out of options.")
        self.model = model
        self._client = _client(client, base_url, api_key).with_options(
            timeout=timeout, max_retries=max_retries
        )
        self._timeout = timeout
        self._instructions = (
            f"{INSTRUCTIONS}\n\nThe operator adds:\n{instructions}" if instructions else INSTRUCTIONS
        )
        self._max_chars = max_chars
        self._options = dict(options or {})

    def __call__(self, report: TaskReport) -> Verdict:
        try:
            return read_verdict(self._ask_in_time(quote(report, self._max_chars)))
        except (TimeoutError, openai.APITimeoutError):
            why = f"no answer came within {self._timeout:g} seconds"
        except openai.APIStatusError as error:
            # Without the body: the agent reads this reason, and an error about a key may quote the key.
            why = f"the endpoint answered with HTTP status {error.status_code}"
        except openai.APIConnectionError:
            why = "the endpoint could not be reached, or dropped the connection"
        except NoVerdictError as error:
            why = str(error)
        except Exception as error:
            why = f"{type(error).__name__}: {error}"
        return Verdict(keep=False, reason=one_line(f"The judge gave no verdict: {why}."))

    def _ask_in_time(self, report: str) -> bytes:
        """The client's time-out is for each read, so it bounds neither retries nor an answer that drips."""
        answer: Future[bytes] = Future()

        def ask() -> None:
            try:
                answer.set_result(self._ask(report))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=ask, name="undodb judge", daemon=True).start()
        return answer.result(self._timeout)

    def _ask(self, report: str) -> bytes:
        # Raw, because the client builds its models without checking them.
        return self._client.chat.completions.with_raw_response.create(
            model=self.model,
            messages=[
                {"role": "system", "content": self._instructions},
                {"role": "user", "content": report},
            ],
            extra_body=self._options,
        ).content


def _client(client: openai.OpenAI | None, base_url: str | None, api_key: str | None) -> openai.OpenAI:
    if client is not None:
        if base_url is not None or api_key is not None:
            raise ValueError("Pass either a client, or base_url and api_key, but not both.")
        if not isinstance(client, openai.OpenAI):
            raise TypeError("client must be an openai.OpenAI, also for the tasks of an AsyncConnection.")
        return client
    if base_url is not None and not base_url.lower().startswith(("http://", "https://")):
        raise ValueError(f"base_url must start with http:// or https://, which {base_url!r} does not.")
    api_key = api_key or os.environ.get("OPENAI_API_KEY")
    if not (api_key or base_url or os.environ.get("OPENAI_BASE_URL")):
        raise ValueError("The judge has no endpoint or key. Pass base_url or api_key, or set OPENAI_API_KEY.")
    # The client insists on a key, though a local server often wants none.
    return openai.OpenAI(base_url=base_url, api_key=api_key or "none")
