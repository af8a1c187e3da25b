"""How a model writes its calls, learned from a sample of them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_plugin_lowbit.chat.styles import PYTHON, find_arguments


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


CALLS = (
    Call("look_up_weather", {"city": "Oslo", "days": 3}),
    Call("read_clock", {"zone": "far north", "hours": [1, 2]}),
)
IDS = ("call00001", "call00002")  # Mistral's templates want nine letters and digits.
# Kimi's template writes no name, since the model puts it into the id.
IDS_WITH_NAMES = tuple(f"functions.{call.name}:{place}" for place, call in enumerate(CALLS))

MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]+\]")
# In a form's texts, these stand for what differs from call to call.
NAME, ID, NUMBER = "\x01", "\x02", "\x03"
WILDCARDS = {ID: "[A-Za-z0-9_-]{1,64}", NUMBER: "[0-9]{1,6}"}


@dataclass(frozen=True)
class CallForm:
    """Two calls are: opening, head, arguments, between, head, arguments, closing."""

    opening: str
    head: str  # From the tool's name to its arguments.
    style: str  # That of the arguments.
    between: str | None  # None if a turn has only one call.
    closing: str
    sorts_keys: bool = False  # Then the model has learned to write arguments in that order.

    @classmethod
    def of(cls, sample: str) -> "CallForm | None":
        """`sample` has the first of `CALLS`, or both, and nothing else."""
        gaps, heads, styles, sorts = [], [], [], False
        for call in [call for call in CALLS if call.name in sample]:
            gap, name, sample = sample.partition(call.name)
            if not name or (found := find_arguments(sample, call.arguments)) is None:
                return None
            gaps.append(_generalized(gap))
            heads.append(NAME + _generalized(sample[: found.start].replace(call.name, NAME)))
            styles.append(found.style)
            sample, sorts = sample[found.end :], sorts or found.was_sorted
        names_follow = any(call.name in text for call in CALLS for text in (*gaps, sample))
        if len(set(zip(heads, styles, strict=True))) != 1 or names_follow:
            return None
        between = gaps[1] if len(gaps) > 1 else None
        closing = _generalized(sample).rstrip()
        return cls(gaps[0].lstrip(), heads[0], styles[0], between, closing, sorts)

    def openings(self) -> list[str]:
        """With no marker to go by, Llama often starts a call as its tools were declared."""
        as_declared = ['{"type": "function", "name": "'] if self.opening == _NAMED else []
        return [self.opening, *as_declared]

    def write(self, calls: Sequence[Call], first_number: int = 0) -> str:
        """Only for the forms of `KNOWN`, whose styles it can write."""
        texts = []
        for number, (name, arguments) in enumerate(calls, first_number):
            if self.style == PYTHON:
                written = ", ".join(f"{key}={_python(value)}" for key, value in arguments.items())
            else:
                written = json.dumps(arguments, ensure_ascii=False)
            texts.append(self.head.replace(NUMBER, str(number)).replace(NAME, name) + written)
        return self.opening + (self.between or "").join(texts) + self.closing


def _generalized(text: str) -> str:
    return re.sub(r"(?<![\w.])\d+(?![\w.])", NUMBER, re.sub("|".join(IDS), ID, text))


def _python(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


_NAMED, _HEAD = '{"name": "', NAME + '", "arguments": '
HERMES = CallForm(
    f"<tool_call>\n{_NAMED}", _HEAD, "json", f"}}\n</tool_call>\n<tool_call>\n{_NAMED}",
    "}\n</tool_call>",
)  # fmt: skip
# A template that cannot write a call has no sample to give. Then the marker that opens one of these
# forms tells which the model uses. They are those of LFM2, Granite 3, Kimi K2 and Hermes.
KNOWN = (
    CallForm("<|tool_call_start|>[", NAME + "(", PYTHON, "), ", ")]<|tool_call_end|>"),
    CallForm(f"<|tool_call|>[{_NAMED}", _HEAD, "json", f"}}, {_NAMED}", "}]"),
    CallForm(
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.",
        f"{NAME}:{NUMBER}<|tool_call_argument_begin|>",
        "json",
        "<|tool_call_end|><|tool_call_begin|>functions.",
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
    HERMES,
)
