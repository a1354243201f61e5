"""Reading bytes over HTTP. The hub's client follows redirects, tries again, and waits out rate limits."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from vlmx.assets.errors import FetchError

if TYPE_CHECKING:
    from httpx2 import Response

CHUNK_BYTES = 1 << 18
TIMEOUT_S = 60
_MOST_FRUITLESS_ANSWERS = 6
_RANGE_REFUSALS = (400, 405, 416, 501)


@dataclass(frozen=True, kw_only=True)
class Remote:
    """A file on a server, and what is known of it beforehand."""

    url: str
    path: str
    """Its path in the hub's repository, or else the name to save it under."""
    size_bytes: int | None = None
    sha256: str | None = None
    revision: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """They may hold a token, which the client drops on a redirect to another host."""
    access_remedy: str = "Download it in a browser, and put it in the benchmark's downloads/ folder."

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_gzip(self) -> bool:
        """Some servers call such a file's compression an encoding. Decoding it would break sizes and resuming."""
        return self.name.endswith(".gz")


def probe(remote: Remote) -> tuple[Remote, bool]:
    """The file with its size filled in, and whether its server answers range requests."""
    with _request(remote, 0, 1) as response:
        size_bytes = _total_bytes(remote, response)
        has_ranges = response.status_code == HTTPStatus.PARTIAL_CONTENT and size_bytes is not None
        return replace(remote, size_bytes=remote.size_bytes or size_bytes), has_ranges


def stream(remote: Remote, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
    """The bytes from `start` up to `stop` or the end. An answer that breaks off is taken up where it broke."""
    from httpx2 import TransportError

    position, fruitless = start, 0
    end = remote.size_bytes if stop is None else stop
    while end is None or position < end:
        if (fruitless := fruitless + 1) > _MOST_FRUITLESS_ANSWERS:
            raise _gave_up(remote, f"its answers end at byte {position:,}")
        with _request(remote, position, stop) as response, suppress(TransportError):
            offset, end = _first_byte(response), _total_bytes(remote, response) if end is None else end
            if offset > position:
                raise FetchError(f"{remote.url} sent other bytes than were asked for. {remote.access_remedy}")
            for chunk in response.iter_raw() if remote.is_gzip else response.iter_bytes():
                # A server that ignores ranges starts again from the first byte.
                if fresh := chunk[position - offset : None if stop is None else stop - offset]:
                    position, fruitless = position + len(fresh), 0
                    yield fresh
                offset += len(chunk)
                if stop is not None and offset > stop:
                    return
            if end is None:
                return


@contextmanager
def explaining_failures(remote: Remote) -> Iterator[None]:
    """For what the client raises once it has stopped trying. Its messages are long, and quote signed addresses."""
    from httpx2 import HTTPError, InvalidURL, UnsupportedProtocol
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

    try:
        yield
    except OfflineModeIsEnabled as error:
        raise FetchError(f"Cannot fetch {remote.path} while HF_HUB_OFFLINE is set. Unset it.") from error
    except (InvalidURL, UnsupportedProtocol) as error:
        raise FetchError(f"Cannot request {remote.url}: {error}") from error
    except HfHubHTTPError as error:
        raise _gave_up(remote, f"HTTP {error.response.status_code}") from error
    except HTTPError as error:
        raise _gave_up(remote, f"the connection failed: {type(error).__name__}") from error


@contextmanager
def _request(remote: Remote, start: int, stop: int | None) -> Iterator["Response"]:
    from huggingface_hub.utils import http_stream_backoff

    headers = {**remote.headers, "Accept-Encoding": "identity"}
    if start > 0 or stop is not None:
        headers["Range"] = f"bytes={start}-{'' if stop is None else stop - 1}"
    request = http_stream_backoff("GET", remote.url, headers=headers, timeout=TIMEOUT_S)
    with explaining_failures(remote), request as response:
        if "Range" in headers and response.status_code in _RANGE_REFUSALS:
            with _request(remote, 0, None) as whole:
                yield whole
        else:
            _require_file(remote, response)
            yield response


def _require_file(remote: Remote, response: "Response") -> None:
    if not response.is_success:
        answer = f"HTTP {response.status_code} {response.reason_phrase}"
    elif response.headers.get("Content-Type", "").startswith("text/html"):
        title = re.search(rb"<title>(.*?)</title>", next(response.iter_bytes(1 << 14), b""), re.I | re.S)
        answer = "a web page" + (f' ("{title[1].decode(errors="replace").strip()}")' if title else "")
    else:
        return
    raise FetchError(f"{remote.url} answered with {answer} instead of the file. {remote.access_remedy}")


def _first_byte(response: "Response") -> int:
    found = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
    return int(found[1]) if found and response.status_code == HTTPStatus.PARTIAL_CONTENT else 0


def _total_bytes(remote: Remote, response: "Response") -> int | None:
    if response.status_code == HTTPStatus.PARTIAL_CONTENT:
        total = response.headers.get("Content-Range", "").rpartition("/")[2]
    else:
        is_decoded = "Content-Encoding" in response.headers and not remote.is_gzip
        total = "" if is_decoded else response.headers.get("Content-Length", "")
    return int(total) if total.isdigit() else None


def _gave_up(remote: Remote, reason: str) -> FetchError:
    return FetchError(
        f"Gave up on {remote.name} from {urlsplit(remote.url).netloc} ({reason}). "
        "Check the network and run the same command again; it goes on from where it stopped."
    )
