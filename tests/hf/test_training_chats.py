"""What examples/tune_chat.py makes of the chats that people have."""

import json
import os
import runpy
import stat
from pathlib import Path

import pytest

from tests.support.adapters import with_adapter
from tests.support.models import write_model
from tests.support.vision_models import byte_tokenizer
from vllm_plugin_lowbit import hf

PLAIN = "{% for m in messages if m.role != 'tool' %}[{{ m.role + ':' + m.content }}]{% endfor %}"
WITH_TOOLS = (
    "{% for tool in tools or [] %}<{{ tool.function.name }}>{% endfor %}"
    "{% for m in messages %}[{{ m.role + ':' + m.content }}{% if 'tool_calls' in m %}call "
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}{% endif %}]{% endfor %}{% if add_generation_prompt %}[assistant:{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
ASK, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}


def calling(arguments, **rest):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **rest}


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(Path(__file__).resolve().parents[2] / "examples/tune_chat.py")


@pytest.fixture
def read(example, tmp_path):
    """Gives a chat's whole text, and the part that is learned."""

    def read(*messages, template=WITH_TOOLS, **keys):
        tokenizer, file = byte_tokenizer({}), tmp_path / "chats.jsonl"
        tokenizer.chat_template = template
        file.write_text("\n" + json.dumps({"messages": messages, **keys}))
        (chat,) = example["read_chats"](file, tokenizer)
        return [tokenizer.decode(ids[ids >= 0]) for ids in (chat["input_ids"], chat["labels"])]

    return read


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)])
@pytest.mark.parametrize("reply", [calling('{"a": 1}', content=None), calling({"a": 1})])
def test_tools_and_calls_reach_the_template(read, reply, tools):
    learned = 'call add{"a": 1}]'
    assert read(ASK, reply, tools=tools) == [f"<add>[user:Hi][assistant:{learned}", learned]


@pytest.mark.parametrize(
    "change",
    [{"role": "User "}, {"tool_calls": None}, {"content": [{"type": "text", "text": "Hi"}]}],
)
def test_other_spellings_change_nothing(read, change):
    assert read(ASK | change, REPLY, tools=None) == ["[user:Hi][assistant:Yo]", "Yo]"]


@pytest.mark.parametrize(
    ("messages", "keys", "cause"),
    [
        ([{"role": "user"}, REPLY], {}, 'messages.0: it needs "content"'),
        ([ASK, REPLY | {"content": None}], {}, 'messages.1: it needs "content"'),
        ([ASK | {"role": "human"}, REPLY], {}, "messages.0.role is 'human'"),
        ([ASK | {"content": 7}, REPLY], {}, "messages.0.content is 7"),
        ([ASK, calling("{")], {}, "messages.1.tool_calls.0.function.arguments is '{'"),
        ([ASK, REPLY], {"tools": TOOLS}, "tools: the model's chat template ignores them"),
        ([ASK, calling({})], {}, "messages.1.tool_calls: the model's chat template leaves it out"),
        ([ASK, ASK | {"role": "tool"}, REPLY], {}, "messages.1.role: the model's chat template"),
    ],
)
def test_the_file_line_and_key_are_named(read, messages, keys, cause):
    with pytest.raises(SystemExit, match=r"Line 2 of .*chats\.jsonl") as refusal:
        read(*messages, template=PLAIN, **keys)
    assert cause in str(refusal.value)


def test_the_umask_decides_who_can_read_the_adapter(example, tmp_path):
    write_model(tmp_path)
    earlier = os.umask(0o027)
    try:
        example["save"](with_adapter(hf.load_model(tmp_path)), tmp_path / "adapter")
    finally:
        os.umask(earlier)
    modes = {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "adapter").iterdir()}
    assert modes == {0o640}
