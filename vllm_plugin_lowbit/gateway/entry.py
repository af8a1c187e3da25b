"""A model as it is listed."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Entry:
    model: str  # As `vllm serve` takes it.
    names: list[str]
    short_names: list[str] = field(default_factory=list)  # Unless another model has them too.
    flags: list[str] = field(default_factory=list)
    mmproj: str | None = None
    # What Ollama keeps beside the weights.
    system: str | None = None
    first_turns: list[dict[str, Any]] = field(default_factory=list)
    chat_defaults: dict[str, Any] = field(default_factory=dict)

    def completed(self, chat: dict[str, Any]) -> dict[str, Any]:
        """A request for a chat completion, with what Ollama would add to it."""
        messages = chat.get("messages")
        if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
            return chat  # The server says what is wrong with it.
        system = [{"role": "system", "content": self.system}] if self.system else []
        if messages[0].get("role") in ("system", "developer"):
            system, messages = messages[:1], messages[1:]
        unset = {key: value for key, value in self.chat_defaults.items() if chat.get(key) is None}
        return chat | unset | {"messages": [*system, *self.first_turns, *messages]}
