"""Tools and reasoning through the official clients, from a server with no flag for them."""

import json
from types import SimpleNamespace

import anthropic
import openai
import pytest

from tests.support.dialects import ANSWER, DIALECTS, THOUGHT, follow_scripts, write_speaker
from tests.support.engine import in_fork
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
QUICK = ("Qwen3", "Qwen3.5")


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in DIALECTS],
)
def speaker(request, tmp_path_factory):
    dialect, folder = DIALECTS[request.param], tmp_path_factory.mktemp("model")
    script = write_speaker(folder, dialect)

    def saying(text, **others):
        scripts = {
            key: script(dialect.thinking + x) for key, x in {"script": text, **others}.items()
        }
        extra = {"vllm_xargs": scripts, "temperature": 0}
        return USUAL | {"extra_body": extra | {"chat_template_kwargs": dialect.template_settings}}

    with tiny_server(folder, prepare=follow_scripts) as server:
        thought = THOUGHT if dialect.thinking else ""
        yield SimpleNamespace(server=server, dialect=dialect, saying=saying, thought=thought)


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
    log, (tools, reasoning) = speaker.server.log.read_text(), speaker.dialect.parsers
    assert f"Tools      read by vLLM's parser {tools}\n" in log
    assert f"Reasoning  read by vLLM's parser {reasoning}\n" in log or not reasoning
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
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=str
)
def test_a_forced_call_fits_its_schema(speaker, choice):
    wrong = speaker.saying(speaker.dialect.call, wish=speaker.dialect.call.replace("Oslo", "Osle"))
    request = {"messages": [QUESTION], "tools": TOOLS, "parallel_tool_calls": False}
    answer = openai_message(speaker.server.client(), False, tool_choice=choice, **request, **wrong)
    arguments = json.loads(answer.message.tool_calls[0].function.arguments)
    assert arguments in ({"city": "Oslo"}, {"city": "Rome"})


def test_a_plain_completion_keeps_to_its_grammar(speaker):
    request = {"prompt": "a", "max_tokens": 9, "grammar": 'root ::= "yes"'}
    answer = speaker.server.http.post("/v1/completions", json=request)
    assert answer.json()["choices"][0]["text"] == "yes"


QWEN = DIALECTS["Qwen3.5"]
THINKS_IF_ASKED = QWEN._replace(prompt="<think>{% if not enable_thinking %}</think>{% endif %}")
NEVER_THINKS = DIALECTS["Qwen3"]._replace(prompt="")


def settled(folder, *words):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    flags = make_arg_parser(FlexibleArgumentParser()).parse_args(["--model", str(folder), *words])
    config = AsyncEngineArgs.from_cli_args(flags).create_engine_config()
    tools = flags.tool_call_parser if flags.enable_auto_tool_choice else None
    reasoning = config.structured_outputs_config.reasoning_parser or None
    return tools, reasoning, flags.default_chat_template_kwargs or None, config.shutdown_timeout


@pytest.mark.parametrize(
    ("dialect", "flags", "expected"),
    [
        (THINKS_IF_ASKED, "", ("qwen3_coder", "qwen3", {"enable_thinking": False}, 80)),
        (NEVER_THINKS, "--shutdown-timeout 0", ("hermes", None, None, 0)),
        (QWEN, "--tool-call-parser hermes --reasoning-parser none", ("hermes", None, None, 80)),
        (QWEN, "--no-enable-auto-tool-choice", (None, "qwen3", None, 80)),
    ],
)
def test_an_answer_is_not_taken_for_reasoning_and_flags_win(tmp_path, dialect, flags, expected):
    write_speaker(tmp_path, dialect)
    assert in_fork(settled, tmp_path, *flags.split()) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{# tools #}{{ messages[0].content }}", "template ignores tools"),
        ("{{ tools | tojson }}{{ messages[0].content }}", "--tool-call-parser"),
    ],
)
def test_tools_that_cannot_work_are_refused(tmp_path, template, cause):
    write_speaker(tmp_path, QWEN, template)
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
