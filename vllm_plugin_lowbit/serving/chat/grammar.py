"""The grammar that holds a model's calls to its own form, and their arguments to their schemas."""

import functools
import itertools
import json
import re
from collections import defaultdict
from typing import Any

import xgrammar
from xgrammar import structural_tag as tags

from vllm_plugin_lowbit.chat.call_form import MARKER, NAME, WILDCARDS, CallForm
from vllm_plugin_lowbit.chat.dialect import Dialect, Thinking
from vllm_plugin_lowbit.chat.styles import (
    arguments_format,
    as_json,
    either,
    optional,
    sequence,
    text,
)
from vllm_plugin_lowbit.serving.requests.schemas import check_document

GAP = tags.RegexFormat(pattern=r"[ \n]{0,4}")
MAX_BLANKS = 64  # In a row, inside JSON. A small model can otherwise write nothing else.
ANY_OBJECT = {"type": "object", "additionalProperties": True}
OTHER_FIELDS = {"patternProperties", "anyOf", "oneOf", "allOf"}
WILDCARD = re.compile(f"([{''.join(WILDCARDS)}])")
# Models leave out the line break beside a marker at times, and no parser minds.
LOOSE = re.compile(rf"([{''.join(WILDCARDS)}]|(?<=>)\n|\n(?=<))")


def calls_format(
    dialect: Dialect, schemas: dict[str, dict[str, Any]], is_forced: bool, is_single: bool
) -> tags.Format:
    """`schemas` has those of the tools that may be called, by name."""
    form = dialect.calls
    assert form is not None
    if form.sorts_keys:
        schemas = json.loads(json.dumps(schemas), object_pairs_hook=_as_jinja_sorts)
    heads = {name: form.head.replace(NAME, name) for name in schemas}
    arguments = {name: arguments_format(schemas[name], form.style) for name in schemas}
    call = either([sequence(_written(heads[name]), arguments[name]) for name in schemas])
    rest = [_written(form.closing)]
    if is_single or form.between is None:
        is_single = True
    else:
        rest.insert(0, tags.StarFormat(content=sequence(_written(form.between), call)))
    rest.append(optional(sequence(GAP, text(dialect.ending))))
    opening = "" if dialect.prompt_opens_call else form.opening
    only_calls = sequence(GAP, _written(opening), call, *rest)
    if is_forced:
        return only_calls
    starts = defaultdict(list)
    for opening, name in itertools.product(form.openings(), schemas):
        start = opening + heads[name]
        trigger = _marker_of_calls(form, dialect) or WILDCARD.split(start)[0]
        starts[trigger].append(sequence(_written(start.removeprefix(trigger)), arguments[name]))
    rules = [(trigger, sequence(either(ways), *rest)) for trigger, ways in starts.items()]
    free = tags.DispatchFormat(rules=rules, loop=not is_single)
    if dialect.prompt_opens_call:
        return either([only_calls, sequence(text(dialect.before_answer), free)])
    return free


def _as_jinja_sorts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return dict(sorted(pairs, key=lambda pair: pair[0].lower()))


def _marker_of_calls(form: CallForm, dialect: Dialect) -> str | None:
    """The opening, as far as a marker that no answer has. Without one, only a name tells."""
    around_answer = dialect.before_answer + dialect.after_answer + dialect.ending
    for marker in MARKER.finditer(WILDCARD.split(form.opening)[0]):
        if marker[0] not in around_answer:
            return form.opening[: marker.end()]
    return None


def _written(part: str) -> tags.Format:
    patterns = WILDCARDS | {"\n": r"\n?"}
    pieces = LOOSE.split(part)  # Every second one is loose.
    return sequence(
        *(
            tags.RegexFormat(pattern=patterns[piece]) if place % 2 else text(piece)
            for place, piece in enumerate(pieces)
        )
    )


def after_reasoning(answer: tags.Format, thinking: Thinking, is_open: bool) -> tags.Format:
    """Unless the prompt has opened the reasoning, the model may go without."""
    begin = "" if is_open else thinking.opening
    reasoning = tags.TagFormat(begin=begin, content=tags.AnyTextFormat(), end=thinking.closing)
    if is_open:
        return sequence(reasoning, GAP, answer)
    return sequence(optional(sequence(GAP, reasoning, GAP)), answer)


def compilable(part: Any) -> Any:
    """A grammar's JSON, less the rules of a tool's schema that xgrammar would refuse."""
    if isinstance(part, list | tuple):
        return [compilable(item) for item in part]
    if not isinstance(part, dict):
        return part
    if part.get("type") != "json_schema":
        return {key: compilable(value) for key, value in part.items()}
    schema = _compilable_schema(json.dumps(part["json_schema"]), part["style"])
    return part | {"json_schema": schema, "max_whitespace_cnt": MAX_BLANKS}


@functools.lru_cache(maxsize=1024)  # An agent sends the same tools with every request.
def _compilable_schema(written: str, style: Any) -> Any:
    schema = json.loads(written)
    if not isinstance(schema, dict):
        return schema
    check_document(schema)
    takes_nothing = schema.get("properties") == {}
    schema = json.loads(written, object_hook=_spelled_out)
    if takes_nothing:
        schema["additionalProperties"] = json.loads(written).get("additionalProperties", False)
    if _compiles(schema, style):
        return schema
    loosened = json.loads(json.dumps(schema), object_hook=_without_refused_pattern)
    return loosened if _compiles(loosened, style) else ANY_OBJECT


def _spelled_out(node: dict[str, Any]) -> dict[str, Any]:
    """xgrammar lets an array or an object hold only what its schema lists."""
    kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if "array" in kinds and "prefixItems" not in node:
        node.setdefault("items", True)
    if "object" in kinds:
        if not (node.get("properties") or node.keys() & OTHER_FIELDS):
            node.setdefault("additionalProperties", True)
        listed, required = node.get("properties") or {}, node.get("required")
        if isinstance(listed, dict) and isinstance(required, list):
            missing = {key: True for key in map(str, required) if key not in listed}
            node["properties"] = listed | missing
    return node


def _without_refused_pattern(node: dict[str, Any]) -> dict[str, Any]:
    pattern = node.get("pattern")
    if isinstance(pattern, str) and not _compiles({"type": "string", "pattern": pattern}, "json"):
        del node["pattern"]
    return node


def _compiles(schema: dict[str, Any], style: Any) -> bool:
    try:
        xgrammar.Grammar.from_structural_tag(as_json(arguments_format(schema, style)))
    except Exception:  # It has errors of several kinds.
        return False
    return True
