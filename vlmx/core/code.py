"""Naming a user's class or function by its code.

The compiled code is read, not the file: a notebook has none, and a file may have been edited since it was imported.
So comments, docstrings and annotations do not count, and the version of Python does.
"""

import dis
import inspect
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partialmethod
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from vlmx.core.declared import Effect, effects_in
from vlmx.core.values import digest, is_installed, is_users, plain

_ADDERS = {"append", "appendleft", "add", "extend", "insert", "update", "setdefault", "put"}
_REMOVERS = {"pop", "popleft", "popitem", "remove", "discard", "clear"}
_WRITES = {f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("SUBSCR", "ATTR", "GLOBAL")}
_NAMED = {*dis.hasname, *dis.hasfree}


def code_digest(definition: Any) -> str:
    """Of a class or function, its user-defined bases, and the helpers and constants that they use.

    Empty for vlmx's own, which another commit may change without making a run another run.
    """
    package = _package(definition)
    if package in ("vlmx", "builtins"):
        return ""
    return f"{_Walk(definition, package).digest()}-py{sys.version_info.major}.{sys.version_info.minor}"


class _Walk:
    """Follows names from one definition, through the user's modules and those of the definition's own package."""

    def __init__(self, root: Any, package: str) -> None:
        self._package = package
        self._waiting, self._seen = deque([root]), {id(root): root}
        self._used: deque[tuple[str, Any]] = deque()
        self._written: set[str] = set()

    def digest(self) -> str:
        parts = []
        while self._waiting or self._used:
            if self._waiting:
                found = self._waiting.popleft()
                parts.append(self._class(found) if inspect.isclass(found) else self._function(found))
                continue
            # Data comes after code, which tells a constant from a counter or a cache that it writes.
            name, value = self._used.popleft()
            if name not in self._written:
                parts.append([name, plain(value, self._name)])
        return digest(parts)

    def _is_followed(self, module: str | None) -> bool:
        return (module or "").partition(".")[0] == self._package or is_users(module)

    def _name(self, definition: Any) -> dict[str, Any]:
        """Modules are left out, so that a script is the same code whether it is run or imported."""
        module = definition.__globals__.get("__name__") if isinstance(definition, FunctionType) else None
        is_python = inspect.isclass(definition) or isinstance(definition, FunctionType)
        if is_python and self._is_followed(module or definition.__module__) and id(definition) not in self._seen:
            self._seen[id(definition)] = definition
            self._waiting.append(definition)
        if wrapped := getattr(definition, "__wrapped__", None):
            self._name(wrapped)
        return {"name": getattr(definition, "__name__", "")}

    def _class(self, cls: type) -> list[Any]:
        methods, annotations = {}, inspect.get_annotations(cls)
        for name, member in sorted(vars(cls).items()):
            if hasattr(member, "vlmx_wraps") and (member := member.vlmx_wraps) is None:
                continue
            if functions := _functions_in(member):
                methods[name] = [self._name(function) for function in functions]
            elif not name.startswith(("__", "_abc_")) and not _is_operational(annotations.get(name)):
                self._used.append((name, member))
        return [cls.__name__, [self._name(base) for base in cls.__bases__], methods]

    def _function(self, function: Any) -> list[Any]:
        if not isinstance(function, FunctionType):
            return [self._name(function)]
        for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
            if parameter.default is not parameter.empty and not _is_operational(parameter.annotation):
                self._used.append((f"{name}=", parameter.default))
        codes = list(_with_nested(function.__code__))
        steps = [step for code in codes for step in dis.get_instructions(code)]
        names = list(dict.fromkeys(step.argval for step in steps if step.opcode in _NAMED))
        self._written |= _written_by(steps, function.__code__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that is not yet set
                self._use(name, cell.cell_contents, names)
        loaded = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        self._use_all(function.__globals__, list(dict.fromkeys(loaded)), names)
        return [function.__name__, [*map(_instructions, codes)], [*self._imported_late(steps, function)]]

    def _use_all(self, namespace: dict[str, Any], used: list[str], names: list[str]) -> None:
        annotations = namespace.get("__annotations__", {})
        for name in used:
            if name in namespace and not name.startswith("__") and not _is_operational(annotations.get(name)):
                self._use(name, namespace[name], names)

    def _use(self, name: str, value: Any, names: list[str]) -> None:
        """`names` are all those in the function, among which are whatever it takes from a module."""
        if isinstance(value, ModuleType):
            if self._is_followed(value.__name__):
                others = [other for other in names if other != name]
                self._use_all(vars(value), others, others)
        elif inspect.isclass(value) or (_functions_in(value) and not inspect.ismethod(value)):
            self._used.append((f"{name}()", self._name(value)))
        else:
            self._used.append((name, value))

    def _imported_late(self, steps: list[dis.Instruction], function: FunctionType) -> Iterator[str]:
        """A module that the function imports itself may not be loaded yet, so its whole file stands for it."""
        for number, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, members = [before.argval for before in steps[:number] if before.opcode in dis.hasconst][-2:]
                with suppress(ImportError, ValueError, OSError):
                    module = resolve_name("." * level + step.argval, function.__globals__.get("__package__"))
                    for name in (module, *(f"{module}.{member}" for member in members or ())):
                        yield from self._source_of(name)

    def _source_of(self, module: str) -> Iterator[str]:
        package = module.partition(".")[0]
        top = None if package == "vlmx" or package in sys.stdlib_module_names else find_spec(package)
        place = top and (top.origin or next(iter(top.submodule_search_locations or ()), None))
        is_followed = place and (package == self._package or not is_installed(place))
        if is_followed and (spec := find_spec(module)) and spec.origin:
            yield Path(spec.origin).read_text(encoding="utf-8", errors="replace")


def _package(definition: Any) -> str:
    return (getattr(definition, "__module__", None) or "builtins").partition(".")[0]


def _is_operational(annotation: Any) -> bool:
    return Effect.OPERATIONAL in effects_in(annotation)


def _functions_in(member: Any) -> list[Any]:
    if isinstance(member, property):
        return [function for function in (member.fget, member.fset) if function]
    if isinstance(member, cached_property | partialmethod):
        return [member.func]
    return [member] if inspect.isfunction(member) or "__wrapped__" in dir(member) else []


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _instructions(code: CodeType) -> list[Any]:
    def operand(value: Any) -> str:
        if isinstance(value, frozenset):  # whose order changes from one process to the next
            return repr(sorted(map(repr, value)))
        return value.co_name if isinstance(value, CodeType) else repr(value)

    # An index into the constants is left out, since a docstring shifts it.
    steps = [(s.opname, operand(s.argval), None if s.opcode in dis.hasconst else s.arg) for s in dis.Bytecode(code)]
    return [code.co_varnames, steps, code.co_exceptiontable.hex()]


def _written_by(steps: list[dis.Instruction], code: CodeType) -> set[str]:
    """The names in each target such as `cache[key] = ...` or `self.calls.append(...)`, whose steps start together."""
    targets = defaultdict(list)
    for step in steps:
        if step.positions is not None:
            targets[step.positions.lineno, step.positions.col_offset].append(step)

    def writes(step: dis.Instruction) -> bool:
        if step.opname in ("LOAD_METHOD", "LOAD_ATTR"):
            return step.argval in _ADDERS | _REMOVERS
        return step.opname in _WRITES or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)

    def is_a_default(target: list[dis.Instruction]) -> bool:
        # `self.size = 2` leaves the class's own `size` as it was.
        return [step.opname for step in target[-2:]] == ["LOAD_FAST", "STORE_ATTR"] and target[-2].argval == "self"

    changed = (target for target in targets.values() if any(map(writes, target)) and not is_a_default(target))
    return {step.argval for target in changed for step in target if step.opcode in _NAMED}
