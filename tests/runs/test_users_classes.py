"""How a user's class is identified: by its constructor's arguments, and by its code."""

import copy
import pickle
import subprocess
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import numpy as np
import pydantic
import pytest

import vlmx
from tests.support.small_runs import child_environment
from vlmx.core.code import code_digest
from vlmx.core.construction import described
from vlmx.core.declared import Effect, declarations


class Loose(vlmx.Planner):
    def __init__(self, first, *more, **named):
        self.kept = [first, more, named]

    def plan(self, footage): ...


@dataclass(frozen=True, slots=True)
class Fixed(vlmx.Planner):
    every: int = 2
    steps: list = field(default_factory=list)

    def plan(self, footage): ...


class Rule:
    def __init__(self, size):
        self._size, self.itself = size, self


def arguments(part):
    return {name: value for name, value in described(part).items() if name not in ("_target_", "_code_")}


def test_arguments_are_as_they_were_given():
    class Child(Loose):
        def __init__(self, letter="A"):
            super().__init__(letter.lower())

    assert arguments(Loose(1, 2, colour="red")) == {"first": 1, "more": [2], "colour": "red"}
    assert arguments(Child()) == {"letter": "A"}
    assert arguments(replace(Fixed(), every=3)) == {"every": 3, "steps": []}
    with pytest.raises(TypeError, match="first"):
        Loose()


@pytest.mark.parametrize("make", [lambda: Loose(1, colour="red"), lambda: Fixed(3)])
def test_a_copy_is_the_same_part(make):
    part = make()
    for twin in (copy.copy(part), copy.deepcopy(part), pickle.loads(pickle.dumps(part))):
        assert described(twin) == described(part)


def test_the_object_stays_the_users_own():
    class Sized(Protocol):
        def size(self): ...

    class Checked(pydantic.BaseModel, vlmx.Planner):
        every: int

        def plan(self, footage): ...

    class Both(Loose, Sized): ...

    assert list(vars(Both(1))) == ["kept"] and arguments(Checked(every=2)) == {"every": 2}


@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.eye(2000) * n,
        lambda n: {(1, n): {n, "a"}},
        lambda n: (float("inf"), float("nan"))[n - 1],
        lambda n: lambda step: step % n,
        lambda n: partial(max, n),
        Rule,
        Fixed,
        Loose,
    ],
)
def test_arguments_that_are_not_json_are_told_apart(make):
    assert described(Loose(make(1))) == described(Loose(make(1))) != described(Loose(make(2)))


def test_a_later_change_is_seen():
    given = {"size": 1}
    part = Loose(given)
    given["size"] = 2
    assert arguments(part) == {"first": {"size": 1}, "_changed_": {"kept": [{"size": 2}, [], {}]}}


def test_a_declaration_may_be_postponed_or_optional():
    class Mine:
        def __init__(self, a: "vlmx.Operational[Unknown]", b: vlmx.Operational[int] | None, c: int): ...  # noqa: F821

    assert [each.effects for each in declarations(Mine).values()] == [{Effect.OPERATIONAL}] * 2 + [set()]


PLUG_IN = '''
import functools, vlmx, beside
SIZES, CALLS, UNUSED, _loaded = {"small": 1}, [], 1, None
PORT: vlmx.Operational[int] = 80

@functools.cache
def helper():
    global _loaded
    from late import scale
    _loaded = CALLS.append(PORT) or "yes"
    return SIZES["small"] * scale * beside.factor()

class Base(vlmx.Planner):
    margin = 5

    @property
    def size(self):
        """The size."""
        return [helper() + 10 for name in "ab" if name in {"a", "b", "c"}]

class Mine(Base):
    def plan(self, footage, least: int = 20):
        return self.size  # a remark
'''


@pytest.fixture
def digest_of(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def after(old="", new=""):
        (tmp_path / "beside.py").write_text("def factor(): return 30".replace(old, new))
        (tmp_path / "late.py").write_text("scale = 40".replace(old, new))
        namespace = {"__name__": "__main__"}
        exec(PLUG_IN.replace(old, new), namespace)
        before = code_digest(namespace["Mine"])
        namespace["Mine"]().plan(None)
        assert code_digest(namespace["Mine"]) == before
        del sys.modules["beside"], sys.modules["late"]
        return before

    return after


@pytest.mark.parametrize("old", ['"small": 1', "margin = 5", "+ 10", "= 20", "return 30", "scale = 40"])
def test_bases_helpers_and_constants_are_code(digest_of, old):
    assert digest_of(old, f"{old}0") != digest_of()


@pytest.mark.parametrize(
    ("old", "new"),
    [("a remark", "\n\n"), ('"""The size."""', ""), ("[], 1,", "[], 2,"), ("= 80", "= 81"), ("t: int", "t: float")],
)
def test_words_and_what_is_unused_or_operational_are_not(digest_of, old, new):
    assert digest_of(old, new) == digest_of()


def test_every_process_gives_the_same_digest_and_vlmx_has_none(digest_of, tmp_path):
    expected = digest_of()
    program = f"{PLUG_IN}\nfrom vlmx.core.code import code_digest\nprint(code_digest(Mine))"
    for seed in "12":
        environment = child_environment() | {"PYTHONHASHSEED": seed}
        done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True)
        assert done.stdout.decode().strip() == expected
    assert code_digest(vlmx.BlockPlanner) == ""
