"""What a server's refusal means, and what to do about it."""

from dataclasses import dataclass
from enum import Enum, auto

from vlmx.core.errors import ItemError

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_QUOTED_CHARACTERS = 300  # vLLM quotes whole arrays of pixels in some messages


class Cause(Enum):
    TRANSIENT = auto()
    REQUEST = auto()
    VIDEO = auto()
    """Every question on this video would fail alike."""
    SETUP = auto()
    """Every request would fail alike."""
    CACHE_MISS = auto()


class RequestFailed(ItemError):
    def __init__(self, message: str, cause: Cause) -> None:
        super().__init__(message)
        self.cause = cause


@dataclass(frozen=True)
class _Known:
    wording: str
    cause: Cause
    remedy: str


_SHOW_LESS = "Lower frame_count or frame_size (max_frames with fps, total_pixels with fit=native)"
NO_LOCAL_FILES = "Cannot load local files"
_ALLOW_FOLDER = (
    "Start vLLM with --allowed-local-media-path FOLDER, where FOLDER holds the videos once links are resolved, "
    "or use model.transport=frames."
)
# By wording, not by status: vLLM answers 500 to some mistakes that no retry mends.
_KNOWN_OF_VLLM = (
    _Known("Cache miss for", Cause.CACHE_MISS, "Start vLLM with a larger --mm-processor-cache-gb."),
    _Known(
        "--trust-request-mm-kwargs",
        Cause.SETUP,
        "Start vLLM with --trust-request-mm-kwargs, to let requests choose and size frames, "
        "or use model.transport=images without fit=native.",
    ),
    _Known(NO_LOCAL_FILES, Cause.SETUP, _ALLOW_FOLDER),
    _Known("must be a subpath", Cause.SETUP, _ALLOW_FOLDER),
    _Known(
        "video(s) may be provided",
        Cause.SETUP,
        "Start vLLM with --limit-mm-per-prompt '{\"video\": 1}', or use model.transport=images for an image model.",
    ),
    _Known(
        "image(s) may be provided",
        Cause.SETUP,
        "Start vLLM with --limit-mm-per-prompt '{\"image\": N}', where N is the most frames of a clip, "
        "or lower frame_count or max_frames.",
    ),
    _Known(
        "maximum context length",
        Cause.REQUEST,
        f"{_SHOW_LESS}, or start vLLM with a larger --max-model-len.",
    ),
    _Known("greater than max allowed", Cause.SETUP, "Start vLLM with --max-logprobs 64."),
    _Known(
        "No such file or directory",
        Cause.VIDEO,
        "The server must see the video at the same path as vlmx does. Mount it there, or use model.transport=frames.",
    ),
    _Known(
        "Could not open video stream",
        Cause.VIDEO,
        "The server's decoder cannot read this video. Use model.transport=frames, which decodes it here.",
    ),
    _Known(
        "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES",
        Cause.VIDEO,
        "Start vLLM with VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES=0, or take fewer or smaller frames.",
    ),
)


@dataclass(frozen=True, kw_only=True)
class Advice:
    """The remedies that differ between vLLM, whose flags are known, and any other server."""

    if_unreachable: str
    key: str
    known: tuple[_Known, ...]


FOR_VLLM = Advice(
    if_unreachable="Start it with `vllm serve MODEL`", key="the value of its --api-key", known=_KNOWN_OF_VLLM
)
FOR_ANY_SERVER = Advice(
    if_unreachable="Start it",
    key="a key that may use this model",
    known=(
        _Known("image(s) may be provided", Cause.SETUP, "Lower frame_count or max_frames, or raise its limit."),
        _Known("maximum context length", Cause.REQUEST, f"{_SHOW_LESS}."),
    ),
)


def explain(status: int, said: str, quotable: str, key_variable: str | None, advice: Advice) -> RequestFailed:
    """`said` is the server's message, and `quotable` the same without the API key."""
    if status in (401, 403) and key_variable is None:
        return RequestFailed(
            f"The server wants an API key ({status}). Export one, and name its variable in model.api_key_env.",
            Cause.SETUP,
        )
    if status in (401, 403):
        # Not quoted: some servers repeat a part of the key, which no search for the whole would find.
        return RequestFailed(
            f"The server refused the API key ({status}). Set {key_variable} to {advice.key}, "
            "or name another variable in model.api_key_env.",
            Cause.SETUP,
        )
    quote = " ".join(quotable.split())
    quote = quote if len(quote) <= _QUOTED_CHARACTERS else f"{quote[:_QUOTED_CHARACTERS]}..."
    cause, remedy = _meaning(status, said, advice)
    return RequestFailed(f'The server answered {status}: "{quote}" {remedy}', cause)


def _meaning(status: int, said: str, advice: Advice) -> tuple[Cause, str]:
    for known in advice.known:
        if known.wording in said:
            return known.cause, known.remedy
    if status == 404:
        return Cause.SETUP, "Check model.name, and model.base_url, which usually ends in /v1."
    if status == 413:
        return Cause.VIDEO, f"{_SHOW_LESS}, or raise the server's limit on a request's size."
    if status == 429:
        return Cause.TRANSIENT, "Lower model.concurrency, or raise model.retries."
    return Cause.TRANSIENT if status in _TRANSIENT_STATUSES else Cause.REQUEST, "See the server's log."
