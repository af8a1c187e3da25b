"""Derives from the package's source what it relies on in a release of vLLM."""

import ast
from collections.abc import Iterator
from pathlib import Path

from maintenance.next_vllm.release import Function, Name, Release, words_in

SHORTEST_TEXT = 12  # A shorter string is found anywhere.


class Source:
    """The package's own side. Without types, an attribute is known only by its spelling."""

    def __init__(self, package: Path) -> None:
        files = sorted((package / "serving").rglob("*.py"))
        self.trees = [ast.parse(file.read_text()) for file in files]
        self.texts: set[str] = set()  # Such as the start of a log line, or the name of a class.
        self.attributes: set[str] = set()  # All that it reads, sets or defines.
        self.given: set[str] = set()  # Those that it sets or defines, for vLLM to read.
        for node in (node for tree in self.trees for node in ast.walk(tree)):
            if isinstance(node, ast.Attribute):
                self.attributes.add(node.attr)
                if isinstance(node.ctx, ast.Store):
                    self.given.add(node.attr)
            elif isinstance(node, ast.keyword) and node.arg:
                self.given.add(node.arg)
            elif isinstance(node, ast.ClassDef):
                self.given.update(_members_of(node))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                if node.value.isidentifier():
                    self.given.add(node.value)
                if len(node.value) >= SHORTEST_TEXT:
                    self.texts.add(node.value)
        self.attributes = {name for name in self.attributes | self.given if name[:2] != "__"}


class Reliance:
    def __init__(self, source: Source, release: Release, targets: list[str]) -> None:
        """`targets` are those of the seams."""
        self._release = release
        self.used: set[Name] = set()
        self.replaced: set[Name] = set()  # Patched or overridden.
        for target in targets:
            module, _, path = target.partition(":")
            if found := release.find(module, path):
                self.replaced.add(found)
                self.used |= {found, Name(found.module, found.path.partition(".")[0])}
        for tree in source.trees:
            self._add_imports_and_overrides(tree)
        self.classes: set[Name] = set()
        for name in list(self.used):
            self._add_what_it_leads_to(name, source.attributes)

    def _add_imports_and_overrides(self, tree: ast.Module) -> None:
        imported: dict[str, Name] = {}
        for node in ast.walk(tree):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if found := self._release.find(node.module or "", alias.name):
                    imported[alias.asname or alias.name] = found
        self.used.update(imported.values())
        classes = (name for name in imported.values() if name.path)
        self.used.update(filter(None, (self._release.member(name, "__init__") for name in classes)))

        def resolved(expression: ast.expr) -> Name | None:
            first, _, rest = ast.unparse(expression).partition(".")
            if first not in imported:
                return None
            module, path = imported[first]
            return self._release.find(module, f"{path}.{rest}")

        ancestors: dict[str, list[Name]] = {}  # Of each class of ours, in vLLM.
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and (found := resolved(node)):
                self.used.add(found)
            if isinstance(node, ast.ClassDef):
                bases = ancestors[node.name] = list(filter(None, map(resolved, node.bases)))
                bases += [
                    far for near in node.bases for far in ancestors.get(ast.unparse(near), ())
                ]
                stock = (self._release.member(b, name) for b in bases for name in _members_of(node))
                self.replaced.update(filter(None, stock))
        self.used |= self.replaced

    def _add_what_it_leads_to(self, name: Name, attributes: set[str]) -> None:
        """A class's members that we spell anywhere, and the classes that their annotations name."""
        release = self._release
        self.used.add(name)
        for class_ in set(release.ancestry(name)) - self.classes:
            self.classes.add(class_)
            for member in filter(release.node, map(class_.child, attributes)):
                self._add_what_it_leads_to(member, attributes)
        for word in _type_words(release.node(name)):
            found = release.find(name.module, word)
            if found and found not in self.classes and any(release.ancestry(found)):
                self._add_what_it_leads_to(found, attributes)


def _members_of(class_: ast.ClassDef) -> Iterator[str]:
    for node in class_.body:
        if isinstance(node, Function):
            yield node.name
        for target in getattr(node, "targets", [getattr(node, "target", None)]):
            if isinstance(target, ast.Name):
                yield target.id


def _type_words(node: ast.AST | None) -> set[str]:
    """The words that say what a member holds or returns."""
    if isinstance(node, Function):
        described = node.returns
    elif isinstance(node, ast.AnnAssign):
        described = node.annotation
    else:
        described = getattr(getattr(node, "value", None), "func", None)
    return words_in(ast.unparse(described)) if described else set()
