"""What `model.extra_body` may not hold: a field that vlmx records under its own key, or a secret."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from vlmx.core.errors import UsageError
from vlmx.core.secrets import SECRET_NAME, without_secrets

_SAMPLING = {name: name for name in ("temperature", "top_p", "presence_penalty", "seed")}
_SET_BY = {
    **_SAMPLING,
    **dict.fromkeys(("model", "models"), "model.name"),
    **dict.fromkeys(("messages", "system"), "system_prompt or prompt_template"),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_new_tokens", "n_predict"), "max_tokens"),
    **dict.fromkeys(("logprobs", "top_logprobs"), "answer_mode"),
    "do_sample": "temperature",
}


def checked_extra_body(extra_body: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy, as it is sent. No value is quoted back, since it may be a secret."""
    try:
        fields: dict[str, Any] = json.loads(json.dumps(dict(extra_body or {}), allow_nan=False))
    except (TypeError, ValueError):
        raise UsageError("model.extra_body is not a JSON object. Give one such as {reasoning_effort: low}.") from None
    for path, value in _entries(fields):
        name, key = path[-1], ".".join(("model.extra_body", *path))
        if re.fullmatch(SECRET_NAME, name) or (isinstance(value, str) and without_secrets(value) != value):
            raise UsageError(
                f"{key} looks like a secret, and model.extra_body is saved with the run. "
                "Put the key in an environment variable, and name that in model.api_key_env."
            )
        # Deeper down, `max_tokens` and `model` mean other things, such as a budget for thinking.
        if name in (_SET_BY if len(path) == 1 else _SAMPLING):
            raise UsageError(f"{key} would override what the run records. Leave it out, and set {_SET_BY[name]}.")
        if path in (("n",), ("stream",)):
            raise UsageError(f"{key} cannot apply, since vlmx reads one whole reply to each question. Leave it out.")
    return fields


def _entries(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    inside = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for name, inner in inside:
        yield (*path, str(name)), inner
        yield from _entries(inner, (*path, str(name)))
