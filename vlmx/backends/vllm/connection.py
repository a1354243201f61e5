"""Requests to the server: bounded in number, retried when that can help, and never giving the key away."""

import ipaddress
import json
import os
import random
import re
import socket
import ssl
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit
from weakref import WeakSet

from vlmx.backends.device import timed
from vlmx.backends.vllm.failures import Cause, RequestFailed, explain
from vlmx.core.errors import UsageError
from vlmx.core.records import Timing

Json = dict[str, Any]

DEFAULT_KEY_VARIABLE = "VLLM_API_KEY"
FIRST_BACKOFF_S = 0.5
_LONGEST_BACKOFF_S = 60.0
_CONNECT_TIMEOUT_S = 10.0
# A shorter key, such as "1" or "test", occurs in replies by chance, and hiding it would change the answer.
_DISTINCT_KEY_LENGTH = 8


def check_address(base_url: str, key_variable: str) -> None:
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
            f"Put the key in the environment variable {DEFAULT_KEY_VARIABLE}."
        )
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key_variable):
        raise UsageError("model.api_key_env takes the name of an environment variable, not the key itself.")


class Connection:
    """Threads may share it. Every failure is a `RequestFailed`."""

    def __init__(self, base_url: str, key_variable: str, *, concurrency: int, timeout_s: float, retries: int) -> None:
        import openai

        self.base_url = base_url.rstrip("/")
        self.root_url = self.base_url.removesuffix("/v1")
        """Where vLLM's own endpoints are."""
        self._key_variable, self._key = key_variable, _read_key(key_variable)
        self._timeout_s, self._retries = timeout_s, retries
        self._slots, self._closed = threading.Semaphore(concurrency), threading.Event()
        self._sockets: WeakSet[socket.socket] = WeakSet()
        hooks = {"request": [lambda request: request.extensions.update(trace=self._note_socket)]}
        self._client = openai.OpenAI(
            base_url=self.base_url,
            api_key=self._key or "none",  # given nothing, the client would send OPENAI_API_KEY
            timeout=openai.Timeout(timeout_s, connect=min(timeout_s, _CONNECT_TIMEOUT_S)),
            max_retries=0,  # it would repeat every 500, and each repeat may decode an hour of video
            http_client=openai.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks, **_route_to(base_url)),
        )

    def call(self, url: str, body: Mapping[str, Any] | None = None, timing: Timing | None = None) -> Json:
        """POST `body`, or GET without one. `timing` is charged for the requests, but not for any wait."""
        attempt = 0
        while True:
            with self._slots:
                self.require_open()
                with timed(timing or Timing(), "generate"):
                    result, asked_wait_s = self._attempt(url, body)
            if not isinstance(result, RequestFailed):
                return result
            if result.cause is not Cause.TRANSIENT or self._retries == 0:
                raise result
            if attempt == self._retries:
                raise RequestFailed(f"{result} It was tried {attempt + 1} times.", result.cause)
            backoff_s = FIRST_BACKOFF_S * 2 ** min(attempt, 16) * random.uniform(1, 1.5)
            self._closed.wait(min(max(backoff_s, asked_wait_s), _LONGEST_BACKOFF_S))
            attempt += 1

    def without_key(self, text: str) -> str:
        """For the server's words that a run keeps."""
        return self._hidden(text) if len(self._key) >= _DISTINCT_KEY_LENGTH else text

    def require_open(self) -> None:
        if self._closed.is_set():
            raise RequestFailed("The run was stopped before this request.", Cause.REQUEST)

    def close(self) -> None:
        """Breaks off the requests in flight, which frees their threads and tells the server to drop them."""
        self._closed.set()
        for open_socket in list(self._sockets):
            with suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)
        self._client.close()

    def _note_socket(self, event: str, facts: Mapping[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._sockets.add(facts["return_value"].get_extra_info("socket"))

    def _attempt(self, url: str, body: Mapping[str, Any] | None) -> tuple[Json | RequestFailed, float]:
        """The reply or the failure, and the wait that the server asked for.

        A failure is returned, not raised, so that no traceback leads back to the client's error and the key in it.
        """
        import openai

        try:
            if body is None:
                reply = self._client.get(url, cast_to=object)
            else:
                reply = self._client.post(url, cast_to=object, body=body)
        except openai.APITimeoutError:
            message = (
                f"The server at {self.base_url} timed out (model.timeout_s={self._timeout_s:g}). "
                "Check that it is up, then raise model.timeout_s or lower model.concurrency."
            )
            return RequestFailed(message, Cause.TRANSIENT), 0
        except openai.APIConnectionError as error:
            message = (
                f"Cannot reach the server at {self.base_url} ({self._hidden(str(error.__cause__ or error))}). "
                "Start it with `vllm serve MODEL`, or correct model.base_url."
            )
            return RequestFailed(message, Cause.TRANSIENT), 0
        except openai.APIStatusError as error:
            said = _message_in(error.body)
            wait = error.response.headers.get("retry-after", "")
            failure = explain(error.status_code, said, self._hidden(said), self._key_variable)
            return failure, float(wait) if wait.isdecimal() else 0
        except json.JSONDecodeError:
            reply = None
        if not isinstance(reply, dict):
            return RequestFailed(f"{url} did not answer with a JSON object. Check model.base_url.", Cause.REQUEST), 0
        return reply, 0

    def _hidden(self, text: str) -> str:
        for spelling in filter(None, (self._key, json.dumps(self._key)[1:-1], quote(self._key, safe=""))):
            text = text.replace(spelling, "***")
        return text


def _read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key and variable != DEFAULT_KEY_VARIABLE:
        raise UsageError("The environment variable that model.api_key_env names is not set. Export the key in it.")
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable} holds a character that no HTTP header can carry. Export the key again.")
    return key


def _message_in(body: object) -> str:
    message = body.get("message") or body.get("detail") or body if isinstance(body, dict) else body
    return message if isinstance(message, str) else json.dumps(message)


def _route_to(base_url: str) -> dict[str, Any]:
    """Plain HTTP on loopback needs no certificates loaded, and must not go to a proxy, which would see the key."""
    url = urlsplit(base_url)
    try:
        is_loopback = ipaddress.ip_address(url.hostname or "").is_loopback
    except ValueError:
        is_loopback = url.hostname == "localhost"
    if is_loopback and url.scheme == "http":
        return {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
    return {}
