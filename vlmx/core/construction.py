"""What a benchmark, planner or backend was made from: its constructor's arguments, and what was set on it since."""

import inspect
import json
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property, wraps
from typing import Any, Self, SupportsIndex

from vlmx.core.code import code_digest
from vlmx.core.declared import Effect, declarations, effects_of, parameters
from vlmx.core.values import CODE, TARGET, attributes_of, digest, is_users, plain, target_of

CHANGED = "_changed_"
_LONGEST_ARGUMENT = 10_000


@dataclass(frozen=True)
class _Construction:
    arguments: dict[str, Any]
    at_first: dict[str, str]
    """A digest of each attribute when the constructor returned."""
    at_last: dict[str, str]
    """The same when a run last ended, since what a run sets is no setting."""
    changed: dict[str, Any] = field(default_factory=dict)


# By id and not on the object, whose `vars` and equality are the user's own.
_constructions: dict[int, _Construction] = {}


class Constructed:
    """Notes its constructor's arguments. It is no metaclass, which would clash with those of users' other bases."""

    _watches_all_attributes = True
    """False where only those named like an argument count."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Not in `__init_subclass__`, which comes before a dataclass is given its `__init__`.
        if not hasattr(vars(cls).get("__init__"), "vlmx_wraps"):
            cls.__init__ = _noting(cls)  # type: ignore[method-assign]
        return super().__new__(cls)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced: Any = super().__reduce_ex__(protocol)
        make, arguments, *rest = reduced
        return (_remake, (make, arguments, _constructions.get(id(self))), *rest)


def arguments_of(part: Any) -> dict[str, Any]:
    """Of a `Constructed` or a frozen dataclass. Values are JSON, but for other such parts, which stay as they are."""
    construction = _constructions.get(id(part))
    if construction is None:
        names = [each.name for each in fields(part) if each.init] if is_dataclass(part) else attributes_of(part)
        return {name: frozen(getattr(part, name)) for name in names}
    changed = _changes(part, construction)
    own = {each.name for each in fields(part) if each.init} if is_dataclass(part) else set()
    others = {
        name: value
        for name, value in changed.items()
        if name not in own and Effect.OPERATIONAL not in effects_of(type(part), name.lstrip("_"))
    }
    arguments = construction.arguments | {name: changed[name] for name in changed if name in own}
    return arguments | ({CHANGED: others} if others else {})


def described(value: Any) -> Any:
    """A value as JSON. A part becomes its class, its code if that is a user's, and its arguments."""
    if is_part(value):
        arguments = {name: _shortened(described(inner)) for name, inner in arguments_of(value).items()}
        return _name_code(type(value)) | arguments
    if isinstance(value, dict):
        return {key: described(inner) for key, inner in value.items()}
    return [described(inner) for inner in value] if isinstance(value, list) else value


def frozen(value: Any) -> Any:
    """A copy that no later change to `value` reaches, ready for `described`."""
    return plain(value, _name_code, is_part)


def is_part(value: Any) -> bool:
    is_frozen = is_dataclass(type(value)) and value.__dataclass_params__.frozen
    return isinstance(value, Constructed) or bool(is_frozen)


@contextmanager
def running(*parts: Any) -> Iterator[None]:
    """What the parts set on themselves in here, such as a loaded model or a counter, does not make them others."""
    watched = [part for part in _with_inner(list(parts)) if id(part) in _constructions]
    for part in watched:
        construction = _constructions[id(part)]
        _constructions[id(part)] = replace(construction, changed=_changes(part, construction), at_last=_marks(part))
    try:
        yield
    finally:
        for part in watched:
            _constructions[id(part)] = replace(_constructions[id(part)], at_last=_marks(part))


def _noting(cls: Any) -> Callable[..., None]:
    own = vars(cls).get("__init__")

    @wraps(cls.__init__)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        # A base's constructor that a subclass calls has nothing to add.
        arguments = _bound(cls, args, kwargs) if type(self) is cls else None
        if own is None:
            super(cls, self).__init__(*args, **kwargs)
        else:
            own(self, *args, **kwargs)
        if arguments is not None:
            _note(self, arguments)

    __init__.vlmx_wraps = own  # type: ignore[attr-defined]
    return __init__


def _bound(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    named = parameters(cls)
    try:
        given = inspect.Signature(list(named.values())).bind(*args, **kwargs).arguments
    except TypeError:
        return None  # the constructor says it better
    arguments = {name: declared.default for name, declared in declarations(cls).items()}
    for name, value in given.items():
        arguments |= value if named[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return {name: frozen(value) for name, value in arguments.items()}


def _note(part: Any, arguments: dict[str, Any]) -> None:
    marks = _marks(part)
    _keep(part, _Construction(arguments, marks, marks))


def _keep(part: Any, construction: _Construction) -> None:
    _constructions[id(part)] = construction
    weakref.finalize(part, _constructions.pop, id(part), None)


def _remake(make: Callable[..., Any], arguments: tuple[Any, ...], construction: _Construction | None) -> Any:
    part = make(*arguments)
    if construction is not None:
        _keep(part, construction)
    return part


def _watched(part: Any) -> dict[str, Any]:
    cls, named = type(part), parameters(type(part))
    takes_all = part._watches_all_attributes and not cls.__module__.startswith("vlmx.")
    return {
        name: value
        for name, value in attributes_of(part).items()
        if (takes_all or name.lstrip("_") in named) and not isinstance(getattr(cls, name, None), cached_property)
    }


def _marks(part: Any) -> dict[str, str]:
    def as_made(inner: Any) -> Any:
        construction = _constructions.get(id(inner))
        return [type(inner).__name__, construction.arguments if construction else arguments_of(inner)]

    return {name: digest([json.dumps(frozen(value), default=as_made)]) for name, value in _watched(part).items()}


def _changes(part: Any, construction: _Construction) -> dict[str, Any]:
    changed, values = dict(construction.changed), _watched(part)
    for name, mark in _marks(part).items():
        if mark == construction.at_first.get(name):
            changed.pop(name, None)
        elif mark != construction.at_last.get(name):
            changed[name] = frozen(values[name])
    return changed


def _with_inner(value: Any) -> Iterator[Any]:
    if is_part(value):
        yield value
        value = arguments_of(value)
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _with_inner(inner)


def _name_code(definition: Any) -> dict[str, Any]:
    is_plug_in = inspect.isclass(definition) and issubclass(definition, Constructed)
    code = code_digest(definition) if is_plug_in or is_users(getattr(definition, "__module__", None)) else ""
    return {TARGET: target_of(definition)} | ({CODE: code} if code else {})


def _shortened(value: Any) -> Any:
    """A whole table given as an argument would swamp the record. A part keeps its keys, which have declarations."""
    text = json.dumps(value)
    is_long = len(text) > _LONGEST_ARGUMENT and not (isinstance(value, dict) and TARGET in value)
    return f"digest {digest([text])}" if is_long else value
