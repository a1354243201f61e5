"""Any Python value as JSON that is the same in every process, and differs where the value does."""

import hashlib
import inspect
import json
import math
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np

TARGET, CODE = "_target_", "_code_"
_TENSOR_SAMPLES = 4096


def digest(values: Iterable[Any]) -> str:
    running = hashlib.sha256()
    for value in values:
        running.update(json.dumps(value).encode())
    return running.hexdigest()[:16]


def target_of(definition: Any) -> str:
    return f"{getattr(definition, '__module__', '')}.{getattr(definition, '__qualname__', definition.__name__)}"


def is_installed(file: str | None) -> bool:
    """Whether a module's file is a library's. A notebook has no file."""
    path = Path(file or "")
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or path.is_relative_to(
        sysconfig.get_path("stdlib")
    )


def is_users(module: str | None) -> bool:
    """Neither vlmx, nor Python's own, nor an installed library."""
    package = (module or "builtins").partition(".")[0]
    if package == "__main__":
        return True
    if package == "vlmx" or package in sys.builtin_module_names:
        return False
    loaded = sys.modules.get(module or "") or sys.modules.get(package)
    return not is_installed(getattr(loaded, "__file__", None))


def plain(
    value: Any,
    name_code: Callable[[Any], dict[str, Any]],
    is_kept: Callable[[Any], bool] = lambda _: False,
    within: tuple[int, ...] = (),
) -> Any:
    """`name_code` describes a class or function. What `is_kept` stays as it is, for the caller to describe."""
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool) or is_kept(value):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else repr(value)
    if isinstance(value, int | str | PurePath):
        return int(value) if isinstance(value, int) else str(value)
    if id(value) in within or value is os.environ:
        return "..."
    inner = partial(plain, name_code=name_code, is_kept=is_kept, within=(*within, id(value)))
    if isinstance(value, bytes | bytearray):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, Mapping):
        return {key if type(key) is str else _text(inner(key)): inner(each) for key, each in value.items()}
    if isinstance(value, Set):
        return sorted(map(inner, value), key=_text)
    if isinstance(value, Sequence) and not isinstance(value, range):
        return [inner(each) for each in value]
    if isinstance(value, partial):
        return {"function": inner(value.func), "args": inner(value.args), "keywords": inner(value.keywords)}
    if inspect.ismethod(value):
        return name_code(value.__func__) | {"self": inner(value.__self__)}
    if inspect.isclass(value) or inspect.isroutine(value):
        return name_code(value)
    return name_code(type(value)) | inner(_state(value))


def attributes_of(value: Any) -> dict[str, Any]:
    in_slots = [name for name, member in inspect.getmembers_static(type(value)) if inspect.ismemberdescriptor(member)]
    held = {name: getattr(value, name) for name in in_slots if not name.startswith("__") and hasattr(value, name)}
    return held | getattr(value, "__dict__", {})


def _state(value: Any) -> dict[str, Any]:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value) if field.init}
    if isinstance(value, np.ndarray):
        return {"shape": value.shape, "values": value.tolist() if value.dtype.hasobject else value.tobytes()}
    if is_users(type(value).__module__):
        return attributes_of(value)
    if type(value).__module__.startswith("torch") and hasattr(value, "numel") and not value.is_meta:
        # Weights may run to gigabytes on a device.
        sample = value.reshape(-1)[:: max(1, value.numel() // _TENSOR_SAMPLES)]
        return {"shape": tuple(value.shape), "values": repr(sample.tolist()).encode()}
    # A library's object has only its printed form to go by, and Python's default form is just an address.
    printed = repr(value)
    return {} if printed.startswith("<") or " at 0x" in printed else {"printed": printed.encode(errors="replace")}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=repr)
