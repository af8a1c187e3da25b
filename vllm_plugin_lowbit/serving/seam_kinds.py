"""The ways in which lowbit changes vLLM, and how each is checked against the installed release.

`check` raises if the change does not fit. `apply` is called only after that.
"""

import functools
import inspect
import pkgutil
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any

from packaging.specifiers import SpecifierSet

from vllm_plugin_lowbit.installation import version_of

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
OPEN_ENDED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
NO_PROOF = ("vllm_plugin_lowbit.", "torch.")  # That these have a member says nothing of vLLM.


@dataclass(frozen=True)
class Assignment:
    """An object of ours takes the place of vLLM's."""

    target: str  # As `module:Class.name` or `module:name`.
    replacement: str = ""  # Its name in our module, unless that is the target's.

    def check(self, module: ModuleType) -> None:
        if callable(stock := self._stock()):
            _check_parameters(self.target, self._ours(module), stock)

    def apply(self, module: ModuleType) -> None:
        self._replace(self._ours(module))

    def _place(self) -> tuple[Any, str]:
        module, _, path = self.target.partition(":")
        owner, _, name = path.rpartition(".")
        return pkgutil.resolve_name(f"{module}:{owner}"), name

    def _stock(self) -> Any:
        owner, name = self._place()
        if name not in vars(owner):
            raise AttributeError(f"{self.target} is gone")
        return _unbound(vars(owner)[name])

    def _ours(self, module: ModuleType) -> Any:
        return getattr(module, self.replacement or self._place()[1])

    def _replace(self, value: Any) -> None:
        owner, name = self._place()
        binding = type(vars(owner)[name])
        setattr(owner, name, binding(value) if binding in (classmethod, staticmethod) else value)


class Patch(Assignment):
    """A function of ours takes the place of vLLM's, and is given that as its first argument."""

    def _ours(self, module: ModuleType) -> Any:
        stock, replacement = self._stock(), super()._ours(module)
        return functools.partial(replacement, stock)

    def apply(self, module: ModuleType) -> None:
        replacement = self._ours(module)

        @functools.wraps(self._stock())  # The engine decodes a call's arguments by its annotations.
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(*args, **kwargs)

        self._replace(patched)


class Addition(Assignment):
    """A class of vLLM's gets a method that it did not have."""

    def check(self, module: ModuleType) -> None:
        self._place()

    def apply(self, module: ModuleType) -> None:
        setattr(*self._place(), self._ours(module))


@dataclass(frozen=True)
class Flag:
    """A name that we set or define, and that vLLM looks for and would silently do without."""

    target: str  # As `module:name`, with the module that reads it. That is not imported.

    def check(self, module: ModuleType) -> None:
        reader, _, path = self.target.partition(":")
        spec = find_spec(reader)
        source = Path(spec.origin).read_text() if spec and spec.origin else ""
        if not all(_has_word(source, name) for name in path.split(".")):
            raise AttributeError(f"{self.target} is gone")


class OnObjects(Flag):
    """A method that we replace on single objects, and not on their class."""


@dataclass(frozen=True)
class Overrides:
    """Each member of our module's subclasses must override one of vLLM's, and take its arguments.

    A private member that the module itself uses is exempt, unless it calls its namesake.
    """

    own: str = ""  # The public members that are exempt too, with spaces between them.
    releases: Mapping[str, str] = field(default_factory=dict)  # For those that only some have.
    target = "the bases of its classes"

    def check(self, module: ModuleType) -> None:
        for ours, name in self.members(module):
            bases = [base for base in ours.__mro__ if not base.__module__.startswith(NO_PROOF)]
            owner = next((base for base in bases if _declares(base, name)), None)
            target = f"{name} of the class that {ours.__name__} extends"
            if owner is None:
                raise AttributeError(f"{target} is gone")
            method = _unbound(inspect.getattr_static(ours, name))
            stock = _unbound(vars(owner).get(name))
            if inspect.isfunction(method) and inspect.isfunction(stock):
                _check_parameters(target, method, stock)

    def members(self, module: ModuleType) -> Iterator[tuple[type, str]]:
        source = inspect.getsource(module)
        absent = {name for name, releases in self.releases.items() if not _is_installed(releases)}
        exempt = absent.union(self.own.split())
        for _, subclass in inspect.getmembers(module, inspect.isclass):
            local = [base for base in subclass.__mro__ if base.__module__ == module.__name__]
            if not any(base.__module__.startswith("vllm.") for base in subclass.__mro__):
                continue
            for name in sorted({name for base in local for name in vars(base)}):
                if name not in exempt and not _is_helper(name, source):
                    yield subclass, name


Change = Assignment | Flag | Overrides


def _is_installed(releases: str) -> bool:
    return SpecifierSet(releases).contains(version_of("vllm") or "", prereleases=True)


def _has_word(source: str, word: str) -> bool:
    # A pattern that starts with plain letters is found many times faster.
    return re.search(rf"{word}\b(?<!\w{word})", source) is not None


def _declares(owner: type, name: str) -> bool:
    return name in vars(owner) or name in inspect.get_annotations(owner)


def _is_helper(name: str, source: str) -> bool:
    if name.startswith(("__", "_abc_")):
        return name not in ("__init__", "__call__")
    return name.startswith("_") and f"self.{name}" in source and f"super().{name}" not in source


def _unbound(member: Any) -> Any:
    return getattr(member, "__func__", member)


def _check_parameters(target: str, ours: Any, stock: Any) -> None:
    """Ours must name a parameter as vLLM does, and in its place, and must accept all the others."""
    if inspect.isbuiltin(stock):  # It has no signature.
        return
    (mine, is_mine_open), (theirs, is_theirs_open) = _parameters(ours), _parameters(stock)
    positional = ([name for name in one if one[name].kind in POSITIONAL] for one in (mine, theirs))
    needed = {name for name in mine if mine[name].default is Parameter.empty}
    is_in_order = all(name == their_name for name, their_name in zip(*positional, strict=False))
    accepts_all = is_mine_open or theirs.keys() <= mine.keys()
    is_given_all = is_theirs_open or needed <= theirs.keys()
    if not (is_in_order and accepts_all and is_given_all):
        found, expected = ", ".join(theirs), ", ".join(mine)
        raise TypeError(f"{target} takes ({found}), but lowbit expects ({expected})")


def _parameters(function: Any) -> tuple[dict[str, Parameter], bool]:
    """Those that have a name of their own, and whether it takes any others."""
    every = inspect.signature(function).parameters.values()
    named = {one.name: one for one in every if one.kind not in OPEN_ENDED}
    is_open_ended = len(named) < len(every)
    return {name: named[name] for name in named if name not in ("self", "cls")}, is_open_ended
