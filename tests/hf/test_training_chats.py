"""What `hf.read_chats` makes of the chats that people have."""

import json

import pyarrow.parquet
import pytest
from transformers import PreTrainedTokenizerFast

from tests.support.vision_models import byte_tokenizer
from vllm_plugin_lowbit import hf
from vllm_plugin_lowbit.hf.chats import shown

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


@pytest.fixture
def read(tmp_path):
    """Gives the whole text of each of a chat's examples, and the part that is learned."""

    def read(*messages, template=WITH_TOOLS, **keys):
        tokenizer, file = byte_tokenizer({}), tmp_path / "chats.jsonl"
        tokenizer.chat_template, tokenizer.eos_token = template, "]"
        file.write_text("\n" + json.dumps({"messages": messages, **keys}))
        (chat,) = hf.read_chats(file, tokenizer)
        return [tokenizer.decode(ids[ids >= 0]) for each in chat for ids in each.values()]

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
    with pytest.raises(ValueError, match=r"Line 2 of .*chats\.jsonl") as refusal:
        read(*messages, template=PLAIN, **keys)
    assert cause in str(refusal.value)


def test_every_turn_of_the_assistant_is_learned_unless_its_weight_is_0(read):
    said = [REPLY | {"content": text} for text in "abcd"]
    _, learned = read(said[0], ASK, said[1], ASK, said[2] | {"weight": 0}, ASK, said[3], ASK)
    assert learned == "b]d]"


def test_a_turn_that_the_template_rewrites_later_is_an_example_of_its_own(read):
    forgetful = WITH_TOOLS.replace("m.content", "(m.content if loop.last else m.content[-2:])")
    first, second = REPLY | {"content": "Hm. No"}, REPLY | {"content": "Ah. Ok"}
    assert read(ASK, first, ASK, second, template=forgetful) == [
        *("[user:Hi][assistant:Hm. No]", "Hm. No]"),
        *("[user:Hi][assistant:No][user:Hi][assistant:Ah. Ok]", "Ah. Ok]"),
    ]


@pytest.fixture
def labels_in(tmp_path):
    def labels_in(data, **options):
        tokenizer, file = byte_tokenizer({}), tmp_path / "chats"
        tokenizer.chat_template, tokenizer.eos_token = WITH_TOOLS, "]"
        file.write_bytes(data)
        return [chat[0]["labels"].tolist() for chat in hf.read_chats(file, tokenizer, **options)]

    return labels_in


LINE = json.dumps({"messages": [ASK, REPLY]})


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(labels_in):
    untidy = f"\r\n{LINE}\r\n \r\n{LINE}".encode("utf-8-sig")
    assert labels_in(untidy) == labels_in(f"{LINE}\n{LINE}\n".encode())


@pytest.mark.parametrize(
    "line",
    [b"{", b"7", b'"caf\xe9"', b'{"messages": [1, {"role": "assistant"}]}', b'{"messages": []}'],
)
def test_a_bad_line_is_named(labels_in, line):
    with pytest.raises(ValueError, match=r"Line 2 of .* is not a chat"):
        labels_in(b"\n" + line)


def test_a_chat_is_never_cut_short(labels_in):
    with pytest.raises(ValueError, match="it has 23 tokens, but the model takes 22"):
        labels_in(LINE.encode(), most_tokens=22)


@pytest.mark.parametrize("template", [PLAIN, WITH_TOOLS])
def test_ten_times_the_turns_take_ten_times_the_work(read, monkeypatch, template):
    render, rendered = PreTrainedTokenizerFast.apply_chat_template, []

    def counted(self, messages, **options):
        rendered[-1] += len(messages)
        return render(self, messages, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "apply_chat_template", counted)
    for turns in (10, 100):
        rendered.append(0)
        _, learned = read(*[ASK, REPLY, ASK, REPLY | {"weight": 0}] * turns, template=template)
        assert learned == ("[assistant:Yo]" if template == PLAIN else "Yo]") * turns
    assert rendered[1] < 11 * rendered[0]


def test_a_template_that_numbers_its_turns(read):
    template = "{% for m in messages %}{{ loop.index }}{{ m.content }}]{% endfor %}"
    assert read(*[ASK, REPLY] * 3, template=template) == [
        "1Hi]2Yo]3Hi]4Yo]5Hi]6Yo]",
        "2Yo]4Yo]6Yo]",
    ]


SYSTEM = {"role": "system", "content": "Be brief."}
TURNS = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]
LAYOUTS = [
    {"system": "Be brief.", "messages": [ASK, REPLY]},
    {"conversations": [{"from": "system", "value": "Be brief."}, *TURNS]},
    {"system": "Be brief.", "instruction": "Hi", "input": "", "output": "Yo"},
    {"prompt": [SYSTEM, ASK], "completion": [REPLY]},
    {"system": "Be brief.", "prompt": "Hi", "completion": "Yo"},
]


def as_parquet(rows):
    stream = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), stream)
    return stream.getvalue().to_pybytes()


def as_lines(rows):
    return "\n".join(map(json.dumps, rows)).encode()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_kind_of_file_gives_the_same_examples(labels_in, layout):
    expected = labels_in(as_lines([{"messages": [SYSTEM, ASK, REPLY]}] * 2))
    array = json.dumps([layout] * 2, indent=2).encode("utf-8-sig")
    for data in (as_lines([layout] * 2), array, as_parquet([layout] * 2)):
        assert labels_in(data) == expected


def test_sharegpts_calls(labels_in):
    turns = [TURNS[0], {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'}]
    turns += [{"from": "observation", "value": "1"}, TURNS[1]]
    messages = [ASK, calling({"a": 1}), {"role": "tool", "content": "1"}, REPLY]
    bare = json.dumps([tool["function"] for tool in TOOLS])
    expected = labels_in(as_lines([{"messages": messages, "tools": TOOLS}]))
    assert labels_in(as_lines([{"conversations": turns, "tools": bare}])) == expected


def test_the_nulls_that_a_table_adds_are_not_learned(labels_in):
    def chat(key, value, kind):
        parameters = {"type": "object", "properties": {key: {"type": kind}}}
        tools = [{"type": "function", "function": {"name": "add", "parameters": parameters}}]
        return {"messages": [ASK, calling({key: value}, content="")], "tools": tools}

    chats = [chat("a", 1, ["integer"]), chat("b", "x", ["string"]), chat("c", None, ["null"])]
    expected = labels_in(as_lines(chats))
    assert labels_in(as_parquet(chats)) == expected
    assert labels_in(as_lines(pyarrow.array(chats).to_pylist())) == expected


def test_keys_that_are_not_read_are_named(labels_in):
    with pytest.raises(ValueError, match=r"Entry 1 .* \['answer', 'question'\].*Alpaca"):
        labels_in(b'[{"question": "Hi", "answer": "Yo"}]')
    with pytest.warns(UserWarning, match=r"not read: \['mood', 'source'\]"):
        labels_in(as_lines([{"messages": [ASK | {"mood": "glad"}, REPLY], "source": "web"}]))
    with pytest.raises(ValueError, match="truncated or damaged"):
        labels_in(as_parquet(LAYOUTS[:1])[:-9])


OPENS_THINKING = (
    "{% for m in messages %}[{{ m.role + ':' + m.content.split('</think>')[-1].strip() }}]"
    "{% endfor %}{% if add_generation_prompt %}[assistant:<think>{% endif %}"
)


@pytest.mark.parametrize(
    "reply",
    [
        REPLY | {"reasoning": "Hm"},
        REPLY | {"reasoning_content": "Hm"},
        REPLY | {"content": "<think>\nHm\n</think>\n\nYo"},
    ],
)
def test_reasoning_that_the_template_drops_is_learned_after_the_servers_prompt(read, reply):
    learned = "Hm\n</think>\n\nYo]"
    whole = f"[user:Hi][assistant:<think>{learned}"
    assert read(ASK, reply, template=OPENS_THINKING) == [whole, learned]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"reasoning": "Hm"}, "messages.1.reasoning: the model's chat template has no place"),
        ({"content": "a] b"}, "messages.1.content: a token that stops the model comes before"),
    ],
)
def test_what_cannot_be_learned_is_refused(read, change, cause):
    with pytest.raises(ValueError, match=cause):
        read(ASK, REPLY | change)


def test_the_next_roles_marker_is_learned_if_that_is_what_stops_the_model(tmp_path):
    tokenizer, file = byte_tokenizer({}), tmp_path / "chats"
    tokenizer.add_tokens(["<user>", "<assistant>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    tokenizer.save_pretrained(tmp_path)
    file.write_bytes(as_lines([{"messages": [ASK, REPLY] * 2}]))

    def learned():
        (examples,) = hf.read_chats(file, hf.load_tokenizer(tmp_path))
        return [shown(example, tokenizer) for example in examples]

    first = "<user>Hi<assistant>"
    assert learned() == [f"{first}«Yo<eos>»", f"{first}Yo{first}«Yo<eos>»"]
    ends = {"eos_token_id": [2, tokenizer.convert_tokens_to_ids("<user>")]}
    (tmp_path / "generation_config.json").write_text(json.dumps(ends))
    assert learned() == [f"{first}«Yo<user>»Hi<assistant>«Yo<user>»"]
