"""The command line as people type it, put into the form that Hydra's grammar needs."""

import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from vlmx.cli.verbs import VERBS
from vlmx.core.checks import suggestion
from vlmx.core.errors import UsageError
from vlmx.core.quoting import override_value, quote

_MULTIRUN = ("-m", "--multirun")
_FLAGS_WITH_VALUES = (
    *("--config-dir", "-cd", "--config-name", "-cn", "--config-path", "-cp"),
    *("--cfg", "-c", "--package", "-p", "--info", "-i"),
)
# Their values are words, even those that look like numbers, such as a folder called 007 or 1e3.
_TEXT_KEYS = re.compile(r"(.*\.)?(query|video|path|name|manifest|system_prompt|prompt_template|\w*_(dir|file))")
_LISTS_OF_WORDS = ("item_ids", "labels", "column_labels")
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_LISTED = re.compile(rf"\s*(?:({_QUOTED})\s*(?=,|$)|((?:\([^()]*\)|[^,])+))")


def split_verb(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """The verb, and Hydra's arguments: flags first, since it takes none between overrides."""
    flags, overrides, words = [], [], []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("-") or previous in _FLAGS_WITH_VALUES:
            flags.append(argument)
        elif "=" in argument or argument.startswith("~"):
            overrides.append(argument)
        else:
            words.append(argument)
    if words == ["help"]:
        return "run", ["--help"]
    if strays := words[1:] if words and words[0] in VERBS else words:
        raise UsageError(
            f"'{strays[0]}' is neither a verb nor a key=value setting.{suggestion(strays[0], VERBS)} "
            "Quote a value that holds spaces. `vlmx --help` lists the verbs."
        )
    verb, is_sweep = words[0] if words else "run", any(flag in _MULTIRUN for flag in flags)
    for override in overrides:
        # Hydra would merge the listed configs into one, and only `fetch` takes them apart again.
        if verb != "fetch" and (listed := re.fullmatch(r"([\w/]+)=\[(.*,.*)\]", override)) and _is_group(listed[1]):
            raise UsageError(f"{listed[1]} takes one choice at a time. To sweep, write: -m {listed[1]}={listed[2]}")
    return verb, [*flags, *(_quoted(override, is_sweep) for override in overrides)]


def _is_group(key: str) -> bool:
    return (resources.files("vlmx.conf") / key).is_dir()


def _quoted(override: str, is_sweep: bool) -> str:
    """Paths and sentences hold characters that Hydra would refuse or, for a comma, silently sweep over."""
    key, _, value = override.partition("=")
    is_list = key.lstrip("+") in _LISTS_OF_WORDS
    if is_list and value.startswith("{"):
        raise UsageError(f"{key} takes no mapping. Give a list, as in {key}=[a,b].")
    if (is_list or key.lstrip("+") == "item") and value and not re.fullmatch(_QUOTED, value) and "${" not in value:
        return f"{key}={_words(value, is_sweep) if is_list else quote(value)}"
    if not value or value == "null" or value[0] in "'\"" or "${" in value:
        return override
    if value.startswith("~/"):
        value = str(Path(value).expanduser())
    is_text = _TEXT_KEYS.fullmatch(key.lstrip("+")) is not None
    if is_text and ("," not in value or not is_sweep or _exists(value)):
        return f"{key}={quote(value)}"
    if key == "runs" and not _parses(f"{key}={value}", allow_sweep=False):
        paths = [value] if _exists(value) else value.removeprefix("[").removesuffix("]").split(",")
        return f"{key}=[{','.join(quote(path.strip()) for path in paths)}]"
    if _parses(f"{key}={value}", allow_sweep=True):
        return f"{key}={value}"
    if value[0] == "[" and value[-1] == "]":
        return f"{key}=[{','.join(quote(part.strip()) for part in value[1:-1].split(','))}]"
    return f"{key}={','.join(map(quote, value.split(',') if is_sweep else [value]))}"


def _words(value: str, is_sweep: bool) -> str:
    """Ids and labels are words, whatever they look like. Outside a sweep, a comma parts them only within brackets."""

    def listed(text: str) -> str:
        return ",".join(
            quoted or override_value(bare.strip()) for quoted, bare in _LISTED.findall(text) if quoted or bare.strip()
        )

    if value[0] == "[" and value[-1] == "]":
        lists = re.split(r"\]\s*,\s*\[", value[1:-1]) if is_sweep else [value[1:-1]]
        return ",".join(f"[{listed(text)}]" for text in lists)
    return value if value == "null" else listed(value) if is_sweep else override_value(value)


def _parses(override: str, *, allow_sweep: bool) -> bool:
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:
        return False
    return allow_sweep or not parsed.is_sweep_override()


def _exists(path: str) -> bool:
    try:
        return Path(path).exists()
    except OSError:
        return False
