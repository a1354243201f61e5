"""Requests to the server: bounded in number, retried when that can help, and never giving the key away."""

import json
import logging
import math
import os
import random
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import quote, urlsplit

from vlmx.backends.device import timed
from vlmx.backends.vllm.failures import FOR_VLLM, Advice, Cause, RequestFailed, explain
from vlmx.backends.vllm.line import HttpLine
from vlmx.core.errors import UsageError
from vlmx.core.records import Timing

logger = logging.getLogger(__name__)

Json = dict[str, Any]

DEFAULT_KEY_VARIABLE = "VLLM_API_KEY"
FIRST_BACKOFF_S = 0.5
_LONGEST_BACKOFF_S = 60.0
_LONG_WAIT_S = 10.0
# A shorter key, such as "1" or "test", occurs in replies by chance, and hiding it would change the answer.
_DISTINCT_KEY_LENGTH = 8


def check_address(base_url: str, key_variable: str | None) -> None:
    """Neither value is quoted back, since a wrong one may hold a secret."""
    try:
        url = urlsplit(base_url)
        is_valid = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"[\s\x00-\x1f]", base_url):
        raise UsageError("model.base_url is not an http or https address. Give one such as http://127.0.0.1:8000/v1.")
    if "@" in url.netloc or url.query or url.fragment:
        raise UsageError(
            "model.base_url is saved with the run, so it may hold no user, password or query. "
            "Put the key in the environment variable that model.api_key_env names."
        )
    if key_variable is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key_variable):
        raise UsageError("model.api_key_env takes the name of an environment variable, not the key itself.")


class Connection:
    """Threads may share it. Every failure is a `RequestFailed`."""

    def __init__(
        self,
        base_url: str,
        key_variable: str | None,
        *,
        concurrency: int,
        timeout_s: float,
        retries: int,
        advice: Advice = FOR_VLLM,
    ) -> None:
        self.base_url = base_url.rstrip("/")
        self.root_url = self.base_url.removesuffix("/v1")
        """Where vLLM's own endpoints are."""
        self._key_variable, self._key = key_variable, _read_key(key_variable)
        self._timeout_s, self._retries, self._advice = timeout_s, retries, advice
        self._slots, self._closed, self._lock = threading.Semaphore(concurrency), threading.Event(), threading.Lock()
        self._lines: list[HttpLine] = []
        self._idle_lines: list[HttpLine] = []
        self._paused_until_s = -math.inf

    def call(self, url: str, body: Mapping[str, Any] | None = None, timing: Timing | None = None) -> Json:
        """POST `body`, or GET without one. `timing` is charged for the requests, but not for any wait."""
        attempt = 0
        while True:
            with self._slots:
                if attempt == 0 and (pause_s := self._paused_until_s - time.monotonic()) > 0:
                    self._closed.wait(pause_s)
                with self._line() as line, timed(timing or Timing(), "generate"):
                    result, asked_wait_s = self._attempt(line, url, body)
                self._pause(asked_wait_s)
            if not isinstance(result, RequestFailed):
                return result
            if result.cause is not Cause.TRANSIENT or self._retries == 0:
                raise result
            if attempt == self._retries:
                raise RequestFailed(f"{result} It was tried {attempt + 1} times.", result.cause)
            backoff_s = FIRST_BACKOFF_S * 2 ** min(attempt, 16) * random.uniform(1, 1.5)
            self._closed.wait(max(min(backoff_s, _LONGEST_BACKOFF_S), asked_wait_s))
            attempt += 1

    def without_key(self, text: str) -> str:
        """For the server's words that a run keeps."""
        return self._hidden(text) if len(self._key) >= _DISTINCT_KEY_LENGTH else text

    def require_open(self) -> None:
        if self._closed.is_set():
            raise RequestFailed("The run was stopped before this request.", Cause.REQUEST)

    def close(self) -> None:
        """Breaks off the requests in flight, which frees their threads and tells the server to drop them."""
        with self._lock:
            self._closed.set()
        for line in self._lines:
            line.close()

    @contextmanager
    def _line(self) -> Iterator[HttpLine]:
        with self._lock:
            self.require_open()
            if not self._idle_lines:
                self._lines.append(HttpLine(self.base_url, self._key, self._timeout_s))
                self._idle_lines.append(self._lines[-1])
            line = self._idle_lines.pop()
        try:
            yield line
        finally:
            self._idle_lines.append(line)

    def _pause(self, wait_s: float) -> None:
        """New requests are held back too. Those that were refused together are announced once."""
        with self._lock:
            until_s = time.monotonic() + wait_s
            if wait_s >= _LONG_WAIT_S and until_s >= self._paused_until_s + _LONG_WAIT_S:
                logger.warning("The server asks for a pause of %.0f s (Retry-After), so the run waits.", wait_s)
            self._paused_until_s = max(self._paused_until_s, until_s)

    def _attempt(self, line: HttpLine, url: str, body: Mapping[str, Any] | None) -> tuple[Json | RequestFailed, float]:
        """The reply or the failure, and the wait that the server asked for.

        A failure is returned, not raised, so that no traceback leads back to the client's error and the key in it.
        """
        import openai

        try:
            reply = line.send(url, body)
        except (TimeoutError, openai.APITimeoutError):
            message = (
                f"The server at {self.base_url} timed out (model.timeout_s={self._timeout_s:g}). "
                "Check that it is up, then raise model.timeout_s or lower model.concurrency."
            )
            return RequestFailed(message, Cause.TRANSIENT), 0
        except openai.APIConnectionError as error:
            message = (
                f"Cannot reach the server at {self.base_url} ({self._hidden(str(error.__cause__ or error))}). "
                f"{self._advice.if_unreachable}, or correct model.base_url."
            )
            return RequestFailed(message, Cause.TRANSIENT), 0
        except openai.APIStatusError as error:
            said = _message_in(error.body)
            failure = explain(error.status_code, said, self._hidden(said), self._key_variable, self._advice)
            wait = error.response.headers.get("retry-after", "") if failure.cause is Cause.TRANSIENT else ""
            return failure, _seconds_in(wait)
        except json.JSONDecodeError:
            reply = None
        if not isinstance(reply, dict):
            return RequestFailed(f"{url} did not answer with a JSON object. Check model.base_url.", Cause.REQUEST), 0
        return reply, 0

    def _hidden(self, text: str) -> str:
        for spelling in filter(None, (self._key, json.dumps(self._key)[1:-1], quote(self._key, safe=""))):
            text = text.replace(spelling, "***")
        return text


def _read_key(variable: str | None) -> str:
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    if not key and variable != DEFAULT_KEY_VARIABLE:
        raise UsageError("The environment variable that model.api_key_env names is not set. Export the key in it.")
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable} holds a character that no HTTP header can carry. Export the key again.")
    return key


def _message_in(body: object) -> str:
    message = body.get("message") or body.get("detail") or body if isinstance(body, dict) else body
    return message if isinstance(message, str) else json.dumps(message)


def _seconds_in(retry_after: str) -> float:
    """The header holds seconds or a date. Anything else asks for no wait."""
    seconds = 0.0
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        seconds = float(retry_after)
    elif date := parsedate_tz(retry_after):
        with suppress(ValueError, OverflowError):
            seconds = mktime_tz(date) - time.time()
    return min(max(seconds, 0), threading.TIMEOUT_MAX / 2)
