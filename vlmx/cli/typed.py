"""From config to objects. A constructor's annotations are its schema, so users' own classes are checked too."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from hydra.utils import get_object
from pydantic import ConfigDict, TypeAdapter, ValidationError

from vlmx.core import declared
from vlmx.core.checks import suggestion
from vlmx.core.errors import UsageError

T = TypeVar("T")
_LENIENT = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True, allow_inf_nan=False)


def call_checked(function: Callable[..., T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Call with config values as keywords, building each `_target_` among them. `prefix` is for messages."""
    parameters = declared.parameters(function) if inspect.isclass(function) else inspect.signature(function).parameters
    hints = get_type_hints(function.__init__ if inspect.isclass(function) else function)
    takes_anything = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    arguments = {}
    for name, value in values.items():
        if name not in parameters and not takes_anything:
            raise UsageError(f"{prefix}{name} is not a setting.{suggestion(name, parameters)} Leave it out.")
        arguments[name] = checked(f"{prefix}{name}", value, hints.get(name, Any))
    for name, parameter in parameters.items():
        is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_named and parameter.default is parameter.empty and name not in arguments:
            raise UsageError(f"{prefix}{name} is needed. Add {prefix}{name}=VALUE.")
    return function(**arguments)


def checked(key: str, value: Any, hint: Any) -> Any:
    """`value` as a `hint`, with any `_target_` built and `~` expanded."""
    built = _build(key, value) if isinstance(value, Mapping) and "_target_" in value else value
    adapter: TypeAdapter[Any] = TypeAdapter(tuple[hint], config=_LENIENT)
    try:
        (result,) = adapter.validate_python((built,))
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] in ("tuple_type", "list_type") and value is not None and not isinstance(value, list):
            return checked(key, [value], hint)  # one value stands for a list of one
        shown = value["_target_"] if built is not value else "null" if value is None else value
        expected = problem["msg"].replace("Input should be", "It should be").partition(", unable")[0]
        raise UsageError(f"{key}={shown} cannot be used. {expected}.") from None
    if isinstance(value, bool) and not isinstance(result, bool):
        raise UsageError(f"{key}={str(value).lower()} cannot be used. It should be a number.")
    if value == "" and isinstance(result, Path):  # as from a shell variable that is not set
        raise UsageError(f"{key} is empty. Give a path, or leave it out.")
    return _expanded(result)


def _build(key: str, node: Mapping[str, Any]) -> Any:
    arguments = {name: value for name, value in node.items() if name != "_target_"}
    return call_checked(target_of(key, node), arguments, f"{key}.")


def target_of(key: str, node: Mapping[str, Any]) -> Any:
    target = node["_target_"]
    try:
        return get_object(target)
    except (ImportError, ValueError) as error:
        raise UsageError(
            f"{key}._target_={target} cannot be imported ({error.__cause__ or error}). "
            "Check the name, and that its module is installed or on PYTHONPATH."
        ) from None


def _expanded(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_expanded, value))
    return value.expanduser() if isinstance(value, Path) else value
