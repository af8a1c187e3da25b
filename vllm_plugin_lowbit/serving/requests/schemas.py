"""Schemas' references, and the structured outputs that grammar libraries cannot safely refuse.

Their native parsers recurse, so a deep enough input overflows the stack and ends the process.
"""

import itertools
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

# xgrammar 0.2 survives at least three times these depths.
MAX_SCHEMA_DEPTH = 2000
MAX_OPEN_GROUPS = 1000
MAX_RULES = 10_000  # A chain of rules takes memory by the square of its length.
MAX_INLINE_REFERENCES = 1000  # References to references can double a schema at every level.


def check_structured_outputs(wanted: StructuredOutputsParams) -> None:
    if wanted.grammar and (rules := wanted.grammar.count("::=")) > MAX_RULES:
        raise refusal(f"The grammar has {rules} rules, but at most {MAX_RULES} fit.")
    if wanted.regex:
        _check_groups(wanted.regex)
    for document in (wanted.json, wanted.structural_tag):
        if isinstance(document, str):
            try:
                document = json.loads(document)
            except (RecursionError, ValueError) as error:
                raise refusal(f"It cannot be read as JSON: {error}") from error
        if isinstance(document, dict):
            check_document(document)


def refusal(problem: str) -> VLLMValidationError:
    return VLLMValidationError(
        f"Invalid schema or grammar in structured_outputs, response_format or tools. {problem}",
        parameter="structured_outputs",
    )


def with_references_inline(schema: dict[str, Any]) -> dict[str, Any]:
    """The same schema with fewer `$ref`. Those stay that lead back into themselves."""
    budget, are_left = MAX_INLINE_REFERENCES, False

    def inline(node: Any, within: tuple[int, ...]) -> Any:
        nonlocal budget, are_left
        if isinstance(node, list):
            return [inline(item, within) for item in node]
        if not isinstance(node, dict):
            return node
        target = _target(node, schema)
        if isinstance(target, dict) and id(target) not in within and budget > 0:
            budget -= 1
            beside = {key: value for key, value in node.items() if key != "$ref"}
            return inline(target | beside, (*within, id(target)))
        are_left |= isinstance(node.get("$ref"), str)
        return {key: inline(value, within) for key, value in node.items()}

    check_document(schema)
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    try:
        inlined = inline(
            {key: schema[key] for key in schema if key not in definitions}, (id(schema),)
        )
    except RecursionError:
        return schema
    return inlined | definitions if are_left else inlined


def check_document(document: dict[str, Any]) -> None:
    """Walks it as a parser would, into each reference the first time that it is met."""
    seen: set[int] = set()
    path = [iter([(document, document)])]
    while path:
        if len(path) > MAX_SCHEMA_DEPTH:
            raise refusal(f"Through $ref, it nests more than {MAX_SCHEMA_DEPTH} levels deep.")
        node, root = next(path[-1], (None, None))
        if root is None:
            path.pop()
        elif isinstance(node, dict | list) and id(node) not in seen:
            seen.add(id(node))
            path.append(_children(node, root))


def _children(node: dict[str, Any] | list[Any], root: Any) -> Iterator[tuple[Any, Any]]:
    """Each with the schema that its references start from."""
    if isinstance(node, list):
        yield from ((item, root) for item in node)
        return
    patterns = node.get("patternProperties")
    for pattern in (node.get("pattern"), *(patterns if isinstance(patterns, dict) else ())):
        if isinstance(pattern, str):
            _check_groups(pattern)
    _check_references_end(node, root)
    yield _target(node, root), root
    for key, value in node.items():
        # A structural tag holds whole schemas under these keys.
        is_root = key in ("schema", "json_schema") and ("begin" in node or node.get("type") == key)
        yield value, value if is_root and value else root


def _check_references_end(node: Any, root: Any) -> None:
    followed: set[int] = set()
    while len(followed) < MAX_SCHEMA_DEPTH and (target := _target(node, root)) is not None:
        followed.add(id(node))
        if id(target) in followed:
            raise refusal(f"The $ref {node['$ref']!r} leads only back to itself.")
        node = target


def _target(node: Any, root: Any) -> Any:
    """None if there is no reference, or a broken one, which the grammar library reports."""
    reference = node.get("$ref") if isinstance(node, dict) else None
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    try:
        for part in unquote(reference).split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            root = root[int(key) if isinstance(root, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return root


def _check_groups(pattern: str) -> None:
    plain = pattern.replace("\\\\", "").replace("\\(", "").replace("\\)", "")
    depths = itertools.accumulate((letter == "(") - (letter == ")") for letter in plain)
    if max(depths, default=0) > MAX_OPEN_GROUPS:
        raise refusal(f"A regular expression nests more than {MAX_OPEN_GROUPS} groups.")
