"""A client for one request at a time, so that a request can be broken off without harming any other."""

import ipaddress
import socket
import ssl
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

_CONNECT_TIMEOUT_S = 10.0


class HttpLine:
    """The client's own timeout bounds each read, so it never ends a reply that trickles."""

    def __init__(self, base_url: str, key: str, timeout_s: float) -> None:
        import openai

        self._timeout_s, self._is_cut = timeout_s, False
        self._socket: socket.socket | None = None
        hooks = {"request": [lambda request: request.extensions.update(trace=self._note_socket)]}
        self._client = openai.OpenAI(
            base_url=base_url,
            api_key=key or "none",  # given nothing, the client would send OPENAI_API_KEY
            timeout=openai.Timeout(timeout_s, connect=min(timeout_s, _CONNECT_TIMEOUT_S)),
            max_retries=0,  # it would repeat every 500, and each repeat may decode an hour of video
            http_client=openai.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks, **_route_to(base_url)),
        )

    def send(self, url: str, body: Mapping[str, Any] | None) -> object:
        """POST `body`, or GET without one. Raises the client's errors, or `TimeoutError` once the time is up."""
        is_late = threading.Event()

        def expire() -> None:
            is_late.set()
            self._cut()

        deadline = threading.Timer(self._timeout_s, expire)
        deadline.daemon = True
        deadline.start()
        try:
            if body is None:
                return self._client.get(url, cast_to=object)
            return self._client.post(url, cast_to=object, body=body)
        finally:
            deadline.cancel()
            deadline.join()  # or it could cut the next request
            if is_late.is_set():  # whatever came of it: a reply of no stated length ends quietly when it is cut
                self._is_cut = False
                raise TimeoutError

    def close(self) -> None:
        self._cut()
        self._client.close()

    def _cut(self) -> None:
        self._is_cut = True
        if self._socket is not None:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _note_socket(self, event: str, facts: Mapping[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._socket = facts["return_value"].get_extra_info("socket")
            if self._is_cut:  # while it was connecting
                self._cut()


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
