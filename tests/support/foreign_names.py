"""Finds, in the package's source, the names that belong to vLLM, transformers or PEFT."""

import ast
import functools
import importlib
import inspect
import re
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[2] / "vllm_plugin_lowbit"
TREES = {file: ast.parse(file.read_text()) for file in sorted(PACKAGE.rglob("*.py"))}
LIBRARIES = ("vllm", "transformers", "peft")
# The folders that handle those libraries' objects. torchao's pickles are not among them.
HANDLERS = [
    tree
    for file, tree in TREES.items()
    if file.relative_to(PACKAGE).parts[0] in ("serving", "hf", "checkpoint", "cli")
    and "torchao" not in str(file.relative_to(PACKAGE))
]


def nodes_of(trees, kind):
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def is_foreign(class_):
    return class_.__module__.partition(".")[0] in LIBRARIES


@functools.cache
def source_of(owner):
    return "".join(map(inspect.getsource, filter(is_foreign, owner.__mro__)))


def is_set_on_instances(owner, attribute):
    """Or declared as a field."""
    pattern = rf"self\.{attribute}\b[^=\n]*=[^=]|^    {attribute}: "
    return re.search(pattern, source_of(owner), re.M)


def full_names():
    """What it imports, what it takes from that with a dot, and what its classes inherit."""
    for file, tree in TREES.items():
        imported = {
            alias.asname or alias.name: f"{node.module}.{alias.name}"
            for node in nodes_of([tree], ast.ImportFrom)
            # What transformers and PEFT export from their top is public, and stays.
            if node.module == "vllm" or node.module.startswith(tuple(f"{x}." for x in LIBRARIES))
            for alias in node.names
        }
        yield from imported.values()
        for node in nodes_of([tree], ast.Attribute):
            owner = imported.get(getattr(node.value, "id", None))
            if owner and isinstance(node.ctx, ast.Load) and not _is_pythons(node.attr):
                yield f"{owner}.{node.attr}"
        if imported:
            parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
            yield from _inherited(importlib.import_module(".".join(parts)))


def _is_pythons(attribute):
    return attribute.startswith("__") or hasattr(dict, attribute)


def _inherited(module):
    for _, ours in inspect.getmembers(module, inspect.isclass):
        bases = list(filter(is_foreign, ours.__mro__))
        if not bases or ours.__module__ != module.__name__:
            continue
        own = {n for n in vars(ours) if n == "__init__" or not n.startswith(("__", "_abc"))}
        used = set(re.findall(r"self\.((?!__)\w+)", inspect.getsource(ours)))
        for name in own | used:
            owners = [each for each in bases if name in vars(each)]
            if owners or is_set_on_instances(bases[0], name):
                base = (owners or bases)[0]
                yield f"{base.__module__}.{base.__name__}.{name}"


def bare_names():
    """Attributes whose owner the source does not show, if they are private or could vanish unseen.

    Nothing is raised when `getattr` falls back on its default, or when an attribute is set that its
    owner has stopped reading.
    """
    found = {*_named_in_strings(), *_set_or_private()} - set(_declared()) | _flags_never_read()
    return {name for name in found if not name.startswith(("__", "lowbit"))}


def _is_call(node, *names):
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) in names


def _is_self(node):
    return getattr(node, "id", None) in ("self", "cls") or _is_call(node, "super")


def _named_in_strings():
    keys = [
        node.slice for node in nodes_of(HANDLERS, ast.Subscript) if _is_call(node.value, "vars")
    ]
    for call in nodes_of(HANDLERS, ast.Call):
        if _is_call(call, "getattr", "hasattr", "setattr"):
            keys += call.args[1:2]
        elif _is_call(getattr(call.func, "value", None), "vars"):  # Such as vars(x).get("y").
            keys += call.args[:1]
    return [key.value for key in keys if isinstance(key, ast.Constant)]


def _set_or_private():
    for node in nodes_of(HANDLERS, ast.Attribute):
        is_set = isinstance(node.ctx, ast.Store)
        if (is_set or node.attr.startswith("_")) and not _is_self(node.value):
            yield node.attr


def _class_attributes(trees):
    for class_ in nodes_of(trees, ast.ClassDef):
        for line in class_.body:
            targets = getattr(line, "targets", [getattr(line, "target", None)])
            yield from (each.id for each in targets if isinstance(each, ast.Name))


def _declared():
    """What the package's own classes have, and what torch's and Python's do."""
    import torch

    yield from _class_attributes(TREES.values())
    for node in nodes_of(TREES.values(), ast.Attribute):
        if isinstance(node.ctx, ast.Store) and _is_self(node.value):
            yield node.attr
    yield from (*dir(torch.Tensor), *dir(torch.nn.Linear(1, 1)))
    yield from ("_asdict", "_replace", "_fields", "_exit", "_C")


def _flags_never_read():
    """The package sets them on its own classes, so they are there for another library to read."""
    read = {
        node.attr
        for node in nodes_of(TREES.values(), ast.Attribute)
        if isinstance(node.ctx, ast.Load)
    }
    serving = [tree for file, tree in TREES.items() if PACKAGE / "serving" in file.parents]
    return set(_class_attributes(serving)) - read - set(_named_in_strings())


def words():
    """Every word of the package's Python and C++."""
    files = [*TREES, *(PACKAGE.parent / "csrc").rglob("*.cpp")]
    return {word for file in files for word in re.findall(r"\w+", file.read_text())}
