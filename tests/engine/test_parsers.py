"""Tools and reasoning through the official clients, from a server with no flag for them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from types import SimpleNamespace

import anthropic
import openai
import pytest

from tests.support.dialects import (
    ANSWER,
    ARGUMENTS,
    DIALECTS,
    THOUGHT,
    follow_scripts,
    write_speaker,
)
from tests.support.engine import in_fork
from tests.support.references import SHARED
from tests.support.tiny_server import tiny_server

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Rome"], "description": "Where"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "Looks outside."}
TOOLS = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
QUESTION = {"role": "user", "content": "Is it cold in Oslo?"}
USUAL = {"model": "tiny", "max_tokens": 200}
QUICK = ("Qwen3",)


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in DIALECTS],
)
def speaker(request, tmp_path_factory):
    dialect, folder = DIALECTS[request.param], tmp_path_factory.mktemp("model")
    script = write_speaker(folder, dialect)

    def saying(text, thinking=dialect.thinking, **others):
        scripts = {key: script(thinking + x) for key, x in {"script": text, **others}.items()}
        return USUAL | {"extra_body": {"vllm_xargs": scripts, "temperature": 0}}

    with tiny_server(folder, prepare=follow_scripts) as server:
        thought = THOUGHT if dialect.thinking else ""
        yield SimpleNamespace(
            server=server, dialect=dialect, saying=saying, thought=thought, script=script
        )


def openai_message(client, streams, **request):
    if not streams:
        return client.chat.completions.create(**request).choices[0]
    with client.chat.completions.stream(**request) as stream:
        return stream.until_done().current_completion_snapshot.choices[0]


def anthropic_message(client, streams, **request):
    if not streams:
        return client.messages.create(**request)
    with client.messages.stream(**request) as stream:
        return stream.get_final_message()


def test_the_log_names_the_parsers(speaker):
    log = speaker.server.log.read_text()
    for row, name in zip(("Tools    ", "Reasoning"), speaker.dialect.parsers, strict=True):
        reader = {None: "none", "lowbit": "read by lowbit"}.get(
            name, f"read by vLLM's parser {name}"
        )
        assert f"{row}  {reader}" in log
    assert [line for line in log.splitlines() if "WARNING" in line and "eager" not in line] == []


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
def test_a_round_with_the_openai_client(speaker, streams):
    client, chat = speaker.server.client(), [QUESTION]
    saying = speaker.saying(speaker.dialect.call)
    first = openai_message(client, streams, messages=chat, tools=TOOLS, **saying)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    assert (getattr(first.message, "reasoning", None) or "") == speaker.thought
    assert not first.message.content

    made = {"name": call.function.name, "arguments": call.function.arguments}
    calls = [{"id": call.id, "type": "function", "function": made}]
    chat += [{"role": "assistant", "content": "", "tool_calls": calls}]
    chat += [{"role": "tool", "tool_call_id": call.id, "content": "Snow"}]
    saying = speaker.saying(speaker.dialect.answer)
    second = openai_message(client, streams, messages=chat, tools=TOOLS, **saying)
    assert (second.finish_reason, second.message.content) == ("stop", ANSWER)
    assert (getattr(second.message, "reasoning", None) or "") == speaker.thought
    if speaker.dialect.parsers[0] != "openai":
        prompt = speaker.server.http.post("/tokenize", json={"messages": chat}).json()["tokens"]
        as_written = speaker.script(speaker.dialect.call.replace("a1b2c3d4e", call.id))
        assert str(as_written)[1:-1] in str(prompt)


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
def test_a_round_with_the_anthropic_client(speaker, streams):
    address = str(speaker.server.http.base_url)
    client = anthropic.Anthropic(base_url=address, api_key="none", max_retries=0)
    request = {"messages": [QUESTION], "tools": [WEATHER | {"input_schema": CITY}]}

    def text(message, kind):
        return "".join(getattr(block, kind) for block in message.content if block.type == kind)

    first = anthropic_message(client, streams, **request, **speaker.saying(speaker.dialect.call))
    (call,) = (block for block in first.content if block.type == "tool_use")
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})
    assert (text(first, "thinking"), text(first, "text")) == (speaker.thought, "")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Snow"}
    request["messages"] += [{"role": "assistant", "content": first.content}]
    request["messages"] += [{"role": "user", "content": [result]}]
    second = anthropic_message(client, streams, **request, **speaker.saying(speaker.dialect.answer))
    assert second.stop_reason == "end_turn"
    assert (text(second, "thinking"), text(second, "text")) == (speaker.thought, ANSWER)


@pytest.mark.parametrize(
    "choice", ["auto", "required", {"type": "function", "function": {"name": "weather"}}], ids=str
)
def test_a_call_fits_its_schema(speaker, choice):
    wrong = speaker.saying(speaker.dialect.call, wish=speaker.dialect.call.replace("Oslo", "Osle"))
    request = {"messages": [QUESTION], "tools": TOOLS, "parallel_tool_calls": False}
    answer = openai_message(speaker.server.client(), False, tool_choice=choice, **request, **wrong)
    arguments = json.loads(answer.message.tool_calls[0].function.arguments)
    assert arguments in ({"city": "Oslo"}, {"city": "Rome"})


def test_arguments_keep_their_types_and_their_freedom(speaker):
    place = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
    numbers = {"type": "array", "items": {"type": "integer"}}
    fields = {
        "behind a reference": ({"$ref": "#/$defs/Place"}, {"x": 1}),
        "of any fields": ({"type": "object", "description": "Free"}, {"x": [2.5]}),
        "of any items": ({"type": "array", "description": "Free"}, [1]),
        "that may be null": ({"anyOf": [numbers, {"type": "null"}]}, [-3]),
        "with a pattern that xgrammar refuses": (
            {"type": "string", "pattern": r"^(O)\1?s"},
            "Oslo",
        ),
    }
    client = speaker.server.client()

    def check(kind, streams):
        schema, value = fields[kind]
        parameters = CITY | {"properties": {"city": schema}, "$defs": {"Place": place}}
        tools = [{"type": "function", "function": WEATHER | {"parameters": parameters}}]
        written = (
            json.dumps(value)
            if '<|"|>' not in speaker.dialect.call
            else str(value).replace("'", "")
        )
        call = re.sub(r'(<\|"\|>|")?Oslo(<\|"\|>|")?', written, speaker.dialect.call)
        saying = speaker.saying(speaker.dialect.call if value == "Oslo" else call)
        request = {"messages": [QUESTION], "tools": tools, **saying}
        (made,) = openai_message(client, streams, **request).message.tool_calls
        assert json.loads(made.function.arguments) == {"city": value}, kind

    with ThreadPoolExecutor(2 * len(fields)) as callers:
        checks = [callers.submit(check, *case) for case in product(fields, (False, True))]
    for done in checks:
        done.result()


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
def test_json_is_the_content_of_a_later_turn_with_or_without_reasoning(speaker, streams):
    dialect = speaker.dialect
    chat = [QUESTION, {"role": "assistant", "content": ANSWER, "reasoning": THOUGHT}, QUESTION]
    request = {"messages": chat, "response_format": {"type": "json_object"}}
    is_harmony = dialect.parsers[0] == "openai"
    around = "<|channel|>final <|constrain|>json<|message|>%s<|return|>" if is_harmony else "%s"
    text, wish = around % "{}", around % "{]"
    may_skip = (
        dialect.markers and dialect.thinking.startswith(dialect.markers[0]) and not is_harmony
    )
    for thinking in (dialect.thinking, *[""] * bool(may_skip)):
        saying = speaker.saying(text, thinking, wish=wish)
        message = openai_message(speaker.server.client(), streams, **request, **saying).message
        assert message.content == "{}"
        assert (getattr(message, "reasoning", None) or "") == (THOUGHT if thinking else "")


def test_a_plain_completion_keeps_to_its_grammar(speaker):
    request = {"prompt": "a", "max_tokens": 9, "grammar": 'root ::= "yes"'}
    answer = speaker.server.http.post("/v1/completions", json=request)
    assert answer.json()["choices"][0]["text"] == "yes"


@pytest.mark.slow
def test_arguments_come_sorted_if_the_template_sorts_them(tmp_path):
    script = write_speaker(tmp_path, gemma := DIALECTS["Gemma 4"])
    fields = CITY["properties"] | {"at": {"type": "integer"}}
    tools = [
        {"type": "function", "function": WEATHER | {"parameters": CITY | {"properties": fields}}}
    ]
    saying = {"vllm_xargs": {"script": script(gemma.call.replace("{city", "{at:9,city"))}}
    with tiny_server(tmp_path, prepare=follow_scripts) as server:
        request = {"messages": [QUESTION], "tools": tools, "extra_body": saying, **USUAL}
        (call,) = openai_message(server.client(), False, **request).message.tool_calls
    assert json.loads(call.function.arguments) == {"at": 9, "city": "Oslo"}


@pytest.mark.slow
def test_a_template_that_drops_a_turns_work_gets_it_written_in(tmp_path):
    template = (
        "{{ tools | tojson }}<think>{% for m in messages %}"
        "<|{{ 'user' if m.role == 'tool' else m.role }}|>{{ m.content or '' }}<eos>{% endfor %}"
        "{# <tool_call> #}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    write_speaker(tmp_path, smol := DIALECTS["SmolLM3"], template)
    made = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    chat = [QUESTION, {"role": "assistant", "reasoning": THOUGHT, "tool_calls": [made]}]
    chat += [{"role": "tool", "tool_call_id": "a", "content": "Snow"}]
    with tiny_server(tmp_path) as server:
        tokens = server.http.post("/tokenize", json={"messages": chat}).json()["tokens"]
        prompt = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    result = "<|user|><tool_response>\nSnow\n</tool_response>"
    assert f"<think>\n{THOUGHT}\n</think>\n{smol.call}<eos>{result}" in prompt


QWEN = DIALECTS["Qwen3.5"]


def parsed(folder, *words):
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser()).parse_args(["--model", str(folder), *words])


def settled(folder, *words):
    from vllm.engine.arg_utils import AsyncEngineArgs

    flags = parsed(folder, *words)
    config = AsyncEngineArgs.from_cli_args(flags).create_engine_config()
    tools = flags.tool_call_parser if flags.enable_auto_tool_choice else None
    return tools, flags.structured_outputs_config.reasoning_parser or None, config.shutdown_timeout


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--tool-call-parser hermes --reasoning-parser none", ("hermes", None, 80)),
        ("--no-enable-auto-tool-choice --shutdown-timeout 0", (None, "qwen3", 0)),
    ],
)
def test_flags_win(tmp_path, flags, expected):
    write_speaker(tmp_path, QWEN)
    assert in_fork(settled, tmp_path, *flags.split()) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{# tools #}{{ messages[0].content }}", "template ignores tools"),
        ("{{ tools | tojson }}{{ messages[-1].content }}", "--tool-call-parser"),
    ],
)
def test_tools_that_cannot_work_are_refused(tmp_path, template, cause):
    write_speaker(tmp_path, DIALECTS["Llama 3"], template)
    with tiny_server(tmp_path) as server:
        client, chat = server.client(), {"messages": [QUESTION], "tools": TOOLS, **USUAL}
        for choice in ("auto", "required"):
            with pytest.raises(openai.BadRequestError, match=cause):
                client.chat.completions.create(**chat, tool_choice=choice, stream=True)
        tool = WEATHER | {"type": "function", "parameters": CITY}
        with pytest.raises(openai.BadRequestError, match=cause):
            client.responses.create(model="tiny", input="Hello", tools=[tool])
        tools = [WEATHER | {"input_schema": CITY}]
        answer = server.http.post("/v1/messages", json=chat | {"tools": tools})
        assert (answer.status_code, cause in answer.text) == (400, True)
        assert client.chat.completions.create(**chat, tool_choice="none").choices


def obstacles(folder, templates):
    from vllm.engine.arg_utils import AsyncEngineArgs

    from vllm_plugin_lowbit.serving.ownership import notes_on

    found = {}
    for file in templates:
        # LFM2's template never writes the marker that its vocabulary has.
        write_speaker(
            folder / file.stem,
            DIALECTS["LFM2" if "LFM" in file.name else "Llama 3"],
            file.read_text(),
        )
        model = AsyncEngineArgs.from_cli_args(parsed(folder / file.stem)).create_model_config()
        found[file.stem] = notes_on(model).obstacle_to_tools
    return found


@pytest.mark.slow
def test_published_templates_pass_the_trial(tmp_path):
    """It tries those beside the clone, if there are any, and one of ours in any case."""
    (ours := tmp_path / "ours.jinja").write_text(QWEN.template)
    found = in_fork(obstacles, tmp_path, [ours, *sorted(SHARED.glob("templates/*.jinja"))])
    refused = {name: why for name, why in found.items() if why and "ignores tools" not in why}
    assert found["ours"] is None
    # Two are written for llama.cpp's Jinja, and fail in Python's.
    assert len(refused) <= 2, refused
