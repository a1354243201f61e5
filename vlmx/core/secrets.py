"""Keeping passwords and keys out of what is saved, logged and printed."""

import re
from collections.abc import Mapping
from typing import Any

SECRET_NAME = (
    r"(?i:[\w-]*(?:(?:api|access|secret)[-_]?key|secret)|(?:(?:api|access|auth|bearer|hf|session)[-_]?)?token"
    r"|[\w-]*(?:password|authorization)[\w-]*)"
)


def without_secrets(text: str) -> str:
    """Masks a URI's password and query, a key typed where the name of a variable belongs, and one in `extra_body`."""
    if "extra_body" in text:
        value = r"""(?:"[^"]*"|'[^']*'|[^\s,}]+)"""
        text = re.sub(rf"""((?<![\w-]){SECRET_NAME}["']?(?:=|: ?)){value}""", r"\1'***'", text)
    text = re.sub(r"(://[^/:@\s]*):[^/\s]*@", r"\1:***@", text)
    text = re.sub(r"(https?://[^\s?]*\?)[^\s'\"]+", r"\1***", text)
    return re.sub(r"(api_key(?:_env)?(?:=|: ))(?![A-Z_][A-Z0-9_]*(?:\s|$)|null\b)\S+", r"\1'***'", text)


def masked(setting: str) -> str:
    """Of `key=value`. A user's class may take a key as a plain argument or in a mapping, and its run records it."""
    key, _, value = setting.partition("=")
    is_secret = value not in ("", "null") and re.fullmatch(SECRET_NAME, key.lstrip("+~").rpartition(".")[2])
    holds_secret = value.startswith(("{", "[")) and re.search(rf"""[{{,] ?["']?{SECRET_NAME}["']?:""", value)
    return f"{key}=***" if is_secret or holds_secret else without_secrets(setting)


def for_the_record(values: Mapping[str, Any]) -> dict[str, Any]:
    """A config as it is saved and logged."""

    def safe(key: str, value: Any) -> Any:
        if key == "extra_body" and without_secrets(f"{key}={value}") != f"{key}={value}":
            return "***"
        if isinstance(value, Mapping):
            return for_the_record(value)
        return without_secrets(f"{key}={value}").removeprefix(f"{key}=") if isinstance(value, str) else value

    return {key: safe(key, value) for key, value in values.items()}
