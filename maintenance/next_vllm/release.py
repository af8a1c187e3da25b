"""A release of vLLM as source text. Nothing of it is imported."""

import ast
import functools
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Name(NamedTuple):
    module: str
    path: str = ""  # Such as `Class.method`. It is empty for the module itself.

    def __str__(self) -> str:
        return f"{self.module}:{self.path}" if self.path else self.module

    def child(self, name: str) -> "Name":
        return Name(self.module, f"{self.path}.{name}".lstrip("."))


class Release:
    def __init__(self, place: Path) -> None:
        """`place` is a wheel, or a folder that holds the folder `vllm`."""
        if place.is_file():
            with zipfile.ZipFile(place) as wheel:
                names = [name for name in wheel.namelist() if re.fullmatch(r"vllm/.*\.py", name)]
                files = {name: wheel.read(name) for name in names}
        else:
            files = {str(f.relative_to(place)): f.read_bytes() for f in place.glob("vllm/**/*.py")}
        if not files:
            raise ValueError(f"{place} is no wheel of vLLM, and holds no folder of it.")
        self.sources = {_module_of(name): text.decode() for name, text in files.items()}
        self._packages = {_module_of(name) for name in files if name.endswith("/__init__.py")}
        self.members = functools.cache(self._members)
        self._lines = functools.cache(lambda module: self.sources[module].split("\n"))

    @functools.cached_property
    def words(self) -> dict[str, set[str]]:
        return {module: words_in(text) for module, text in self.sources.items()}

    @functools.cached_property
    def spread(self) -> Counter[str]:
        """In how many modules each word stands."""
        return Counter(word for words in self.words.values() for word in words)

    def _members(self, module: str) -> dict[str, ast.AST]:
        """What a module defines or imports, and what its classes and their objects have."""
        tree = ast.parse(self.sources.get(module, ""))
        members: dict[str, ast.AST] = {}
        for path, node in _definitions(tree.body, ""):
            is_annotated = isinstance(members.get(path), ast.AnnAssign)
            if isinstance(node, Function) or not (is_annotated or _is_code(members.get(path))):
                members[path] = node
        return members

    def node(self, name: Name) -> ast.AST | None:
        return self.members(name.module).get(name.path)

    def functions(self, module: str) -> list[Name]:
        members = self.members(module).items()
        return [Name(module, path) for path, node in members if isinstance(node, Function)]

    def text(self, name: Name) -> str:
        """That of a function as it is written, which is far quicker to get than its code."""
        node = self.node(name)
        if not isinstance(node, Function):
            return ""
        return "\n".join(self._lines(name.module)[node.lineno - 1 : node.end_lineno])

    def code(self, name: Name) -> list[str]:
        """The lines of a function, without its comments, docstring, signature or layout."""
        node = self.node(name)
        if not isinstance(node, Function):
            return []
        body = node.body[1:] if ast.get_docstring(node) else node.body
        return [line.strip() for part in body for line in ast.unparse(part).splitlines()]

    def find(self, module: str, path: str = "") -> Name | None:
        """Where it is defined, through imports and base classes."""
        found = Name(module) if module in self.sources else None
        for part in filter(None, path.split(".")):
            found = found and self.member(found, part)
        return found

    def member(self, owner: Name, name: str) -> Name | None:
        if owner.path:
            children = (ancestor.child(name) for ancestor in self.ancestry(owner))
            return next(filter(self.node, children), None)
        node = self.node(owner.child(name))
        if isinstance(node, ast.ImportFrom):
            source = self._absolute(owner.module, node)
            original = next(a.name for a in node.names if (a.asname or a.name) == name)
            if source in self.sources and source != owner.module:
                return self.member(Name(source), original)
        if f"{owner.module}.{name}" in self.sources and not _is_code(node):
            return Name(f"{owner.module}.{name}")
        return owner.child(name) if node else None

    def ancestry(self, class_: Name) -> Iterator[Name]:
        if isinstance(node := self.node(class_), ast.ClassDef):
            yield class_
            for base in node.bases:
                found = self.find(class_.module, ast.unparse(base).partition("[")[0])
                if found and found != class_:
                    yield from self.ancestry(found)

    def _absolute(self, module: str, node: ast.ImportFrom) -> str:
        if not node.level:
            return node.module or ""
        package = module.rsplit(".", node.level - (module in self._packages))[0]
        return f"{package}.{node.module}" if node.module else package


def words_in(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def parameters_of(function: Function) -> str:
    """Without annotations. An `=` marks one that has a default."""
    given = function.args
    positional = [argument.arg for argument in (*given.posonlyargs, *given.args)]
    needed = len(positional) - len(given.defaults)
    names = positional[:needed] + [f"{name}=" for name in positional[needed:]]
    if given.vararg or given.kwonlyargs:
        names.append(f"*{given.vararg.arg if given.vararg else ''}")
    for argument, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        names.append(f"{argument.arg}=" if default else argument.arg)
    if given.kwarg:
        names.append(f"**{given.kwarg.arg}")
    return ", ".join(names)


def _module_of(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _is_code(node: ast.AST | None) -> bool:
    return isinstance(node, Function | ast.ClassDef)


def _definitions(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, ast.AST]]:
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            yield from _definitions([*node.body, *node.orelse], prefix)
        elif isinstance(node, ast.ClassDef):
            yield prefix + node.name, node
            yield from _definitions(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, Function):
            yield prefix + node.name, node
            for inner in _statements(node) if prefix else ():
                for target in _targets(inner):
                    if isinstance(target, ast.Attribute) and ast.unparse(target.value) == "self":
                        yield prefix + target.attr, inner
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from ((prefix + (alias.asname or alias.name), node) for alias in node.names)
        else:
            names = (target.id for target in _targets(node) if isinstance(target, ast.Name))
            yield from ((prefix + name, node) for name in names)


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    for field in ("body", "orelse", "finalbody"):
        for inner in getattr(node, field, ()):
            yield inner
            yield from _statements(inner)


def _targets(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.AnnAssign):
        return [node.target]
    targets = node.targets if isinstance(node, ast.Assign) else []
    return [part for target in targets for part in getattr(target, "elts", [target])]
