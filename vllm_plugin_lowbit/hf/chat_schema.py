"""One chat: what a request to the server has, in any usual spelling."""

import json
from typing import Any, Literal

import pydantic

REASONING = ("reasoning", "reasoning_content", "thinking")


class Function(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=1)
    # OpenAI's API gives these as JSON text. Templates want the object, as the server gives them.
    arguments: dict[str, Any] = {}

    @pydantic.field_validator("arguments", mode="before")
    @classmethod
    def parse(cls, arguments: Any) -> Any:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments


class ToolCall(pydantic.BaseModel, extra="allow"):
    type: Literal["function"] = "function"
    function: Function


class Message(pydantic.BaseModel, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool", "ipython"]
    content: str | None = None
    tool_calls: list[ToolCall] | None = None
    reasoning: str | None = None
    weight: Literal[0, 1] | None = pydantic.Field(None, exclude=True)  # 0 is not learned.

    @pydantic.model_validator(mode="before")
    @classmethod
    def one_name_for_reasoning(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        first, *others = [given[key] for key in REASONING if given.get(key)] or [None]
        if any(other != first for other in others):
            raise ValueError(f"only one of {', '.join(REASONING)} may hold its reasoning")
        return given | {"reasoning": first, "reasoning_content": None}

    @pydantic.field_validator("role", mode="before")
    @classmethod
    def in_lower_case(cls, role: Any) -> Any:
        return role.strip().lower() if isinstance(role, str) else role

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def join_text_parts(cls, content: Any) -> Any:
        match content:
            case [*parts] if parts and all(map(is_text_part, parts)):
                return "\n".join(part["text"] for part in parts)
        return content

    @pydantic.model_validator(mode="after")
    def says_something(self) -> "Message":
        if self.content is None and not self.tool_calls:
            raise ValueError('it needs "content", or "tool_calls"')
        return self

    def for_template(self) -> dict[str, Any]:
        """Templates look for the key "tool_calls", and most add the content to other text."""
        given = self.model_dump(exclude=None if self.tool_calls else {"tool_calls"})
        return {"content": ""} | {key: value for key, value in given.items() if value is not None}


class Chat(pydantic.BaseModel):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def describe(error: Exception) -> str:
    if not isinstance(error, pydantic.ValidationError):
        return str(error)
    first = error.errors()[0]
    key = ".".join(map(str, first["loc"])) or "the chat"
    found = "" if isinstance(first["input"], dict | list) else f" is {first['input']!r}"
    return f"{key}{found}: {first['msg'].removeprefix('Value error, ')}"
