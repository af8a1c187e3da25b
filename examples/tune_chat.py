"""Trains a LoRA adapter on a quantized chat model.

    python examples/tune_chat.py MODEL examples/chats.jsonl adapter
    vllm serve MODEL --quantization lowbit --enable-lora --lora-modules mine=adapter

Each line of the file is {"messages": [{"role": ..., "content": ...}, ...]}, with "tools" and
"tool_calls" as in OpenAI's API. The model learns to give each chat's last message, which is the
assistant's.
"""

import argparse
import functools
import json
import random
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jinja2
import peft
import pydantic
import torch
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from vllm_plugin_lowbit import hf

NOT_LEARNED = -100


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
    tools: list[dict[str, Any]] | pydantic.Json[list[dict[str, Any]]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def check_nothing_is_dropped(chat: Chat, render: Callable[..., str]) -> None:
    """A template skips, without a word, the roles and tools that it does not know."""
    messages = [message.for_template() for message in chat.messages]
    whole = render(messages)
    if chat.tools and render(messages, tools=None) == whole:
        raise ValueError("tools: the model's chat template ignores them")
    for place, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            other = calls[0] | {"function": calls[0]["function"] | {"name": "another name"}}
            changes = {"tool_calls": [other, *calls[1:]]}
        else:
            changes = {"content": message["content"] + "."}
        if render([*messages[:place], message | changes, *messages[place + 1 :]]) == whole:
            key = "tool_calls" if calls else "role"
            raise ValueError(f"messages.{place}.{key}: the model's chat template leaves it out")


def encode(line: bytes, tokenizer: PreTrainedTokenizerBase) -> dict[str, torch.Tensor]:
    chat = Chat.model_validate(json.loads(line))
    if len(chat.messages) < 2 or chat.messages[-1].role != "assistant":
        raise ValueError('it needs "messages" that end with a reply from the "assistant"')
    options = (chat.chat_template_kwargs or {}) | {"tools": chat.tools or None}
    apply_template = functools.partial(tokenizer.apply_chat_template, **options)
    check_nothing_is_dropped(chat, functools.partial(apply_template, tokenize=False))
    messages = [message.for_template() for message in chat.messages]
    prompt = apply_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    tokens = torch.tensor([apply_template(messages)["input_ids"]])
    labels = tokens.clone()
    # Some templates end a prompt with more than comes before a finished reply.
    for place, (asked, given) in enumerate(zip(prompt, tokens[0].tolist(), strict=False)):
        if asked != given:
            break
        labels[0, place] = NOT_LEARNED
    return {"input_ids": tokens, "labels": labels}


def describe(error: Exception) -> str:
    if not isinstance(error, pydantic.ValidationError):
        return str(error)
    first = error.errors()[0]
    key = ".".join(map(str, first["loc"])) or "the line"
    found = "" if isinstance(first["input"], dict | list) else f" is {first['input']!r}"
    return f"{key}{found}: {first['msg'].removeprefix('Value error, ')}"


def save(model: peft.PeftModel, folder: Path) -> None:
    model.save_pretrained(folder)
    # safetensors makes its files private whatever the umask, and a server may run as another user.
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / "adapter_config.json", file)


def read_chats(file: Path, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, torch.Tensor]]:
    chats = []
    for number, line in enumerate(file.read_bytes().splitlines(), 1):
        try:
            chats += [encode(line, tokenizer)] if line.strip() else []
        except (TypeError, ValueError, jinja2.TemplateError) as error:
            problem = f"Line {number} of {file} is not a chat in UTF-8 JSON that can be trained on"
            raise SystemExit(f"{problem}: {describe(error)}") from None
    if not chats:
        raise SystemExit(f"{file} has no chats.")
    return chats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, a name on the hub, or a GGUF file")
    parser.add_argument("chats", type=Path)
    parser.add_argument("adapter", type=Path, help="the folder to make")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    arguments = parser.parse_args()
    if not arguments.chats.is_file():
        parser.error(f"{arguments.chats} is not a file")
    if arguments.adapter.exists():
        parser.error(f"{arguments.adapter} exists already")
    if min(arguments.epochs, arguments.rank, arguments.learning_rate) <= 0:
        parser.error("--epochs, --rank and --learning-rate must be positive")
    tokenizer = hf.load_tokenizer(arguments.model)
    if not tokenizer.chat_template:
        parser.error(f"{arguments.model} has no chat template")
    chats = read_chats(arguments.chats, tokenizer)

    torch.manual_seed(0)
    rank, shuffler = arguments.rank, random.Random(0)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    model = peft.get_peft_model(hf.load_model(arguments.model), hf.register_fast_lora(config))
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, arguments.learning_rate, fused=True)
    steps = [chat for _ in range(arguments.epochs) for chat in shuffler.sample(chats, len(chats))]
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, len(steps))
    for chat in (progress := tqdm(steps, "Training", unit=" chats")):
        loss = model(**{key: value.to(model.device) for key, value in chat.items()}).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}")
    save(model, arguments.adapter)


if __name__ == "__main__":
    main()
