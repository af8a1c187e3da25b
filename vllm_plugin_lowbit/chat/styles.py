"""The styles in which models write a call's arguments: JSON, several kinds of XML, and Python."""

import json
import typing
from typing import Any, NamedTuple

import xgrammar
from xgrammar import structural_tag as tags

PYTHON = "python"
# All but the last are xgrammar's own, and JSON is the first.
STYLES = (*typing.get_args(tags.JSONSchemaFormat.model_fields["style"].annotation), PYTHON)
SCHEMAS: dict[type, dict[str, Any]] = {  # Of the made-up arguments.
    str: {"type": "string"},
    int: {"type": "integer"},
    list: {"type": "array", "items": {"type": "integer"}},
}


class Found(NamedTuple):
    style: str
    start: int
    end: int
    was_sorted: bool


def arguments_format(schema: dict[str, Any], style: Any) -> tags.Format:
    if style != PYTHON:
        return tags.JSONSchemaFormat(json_schema=schema, style=style)
    fields, required = schema.get("properties") or {}, schema.get("required") or ()
    definitions: dict[str, Any] = {
        key: schema[key] for key in ("$defs", "definitions") if key in schema
    }
    written: list[tags.Format] = []  # The ways to write one or more of the fields so far.
    may_be_empty = True
    for key, field in fields.items() if isinstance(fields, dict) else ():
        pair = [text(f"{key}="), _python_value(field, definitions)]
        ways: list[tags.Format] = [sequence(*pair)] if may_be_empty else []
        if written:
            later = sequence(text(", "), *pair)
            ways.append(sequence(either(written), later if key in required else optional(later)))
        written, may_be_empty = ways, may_be_empty and key not in required
    return either([*written, text("")] if may_be_empty else written)


def _python_value(field: Any, definitions: dict[str, Any]) -> tags.Format:
    """The parsers take JSON's words too, so only the commonest case gets Python's."""
    if not isinstance(field, dict):
        return tags.JSONSchemaFormat(json_schema=True)
    if field.get("type") == "boolean":
        return either([text("True"), text("False")])
    return tags.JSONSchemaFormat(json_schema=definitions | field)


def find_arguments(sample: str, arguments: dict[str, Any]) -> Found | None:
    """Where they first lie in `sample`, in the first style whose grammar takes them."""
    fields = {key: SCHEMAS[type(value)] for key, value in arguments.items()}
    first_key = min(sample.find(key) for key in arguments)
    for style in STYLES:
        for order in dict.fromkeys([tuple(fields), tuple(sorted(fields))]):  # Some templates sort.
            schema = {"type": "object", "properties": {key: fields[key] for key in order}}
            matcher = matcher_of(arguments_format(schema | {"required": list(order)}, style))
            for start in range(first_key + 1):
                if not sample[start].isspace() and (end := _shortest(matcher, sample, start)):
                    return Found(style, start, end, order != tuple(fields))
    return None


def _shortest(matcher: xgrammar.GrammarMatcher, sample: str, start: int) -> int | None:
    matcher.reset()
    for end in range(start + 1, len(sample) + 1):
        if not matcher.accept_string(sample[end - 1]):
            return None
        if matcher.is_completed():
            return end
    return None


def matcher_of(format: tags.Format) -> xgrammar.GrammarMatcher:
    """It has no vocabulary, and so takes only text."""
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1)
    return xgrammar.GrammarMatcher(compiler.compile_structural_tag(as_json(format)))


def as_json(format: tags.Format) -> str:
    return json.dumps(tags.StructuralTag(format=format).model_dump())


def text(value: str) -> tags.Format:
    return tags.ConstStringFormat(value=value)


def sequence(*elements: tags.Format) -> tags.Format:
    return tags.SequenceFormat(elements=list(elements))


def either(elements: list[tags.Format]) -> tags.Format:
    return tags.OrFormat(elements=elements)


def optional(content: tags.Format) -> tags.Format:
    return tags.OptionalFormat(content=content)
