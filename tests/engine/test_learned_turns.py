"""What training labels, the server reads back as the chat that it came from."""

import json
import re

import pytest

from tests.support.dialects import ANSWER, DIALECTS, THOUGHT, write_speaker
from tests.support.engine import in_fork
from tests.support.references import SHARED
from vllm_plugin_lowbit import hf

CITY = {"city": {"type": "string", "description": "Where"}}
SCHEMA = {"type": "object", "properties": CITY, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Looks outside.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
# The markers with which the models of the published templates end a turn.
ENDS = re.compile(
    r"<\|(im_end|eot_id|eom_id|end|user|observation|END_OF_TURN_TOKEN|assistant_end|tools_suffix"
    r"|end_of_text|message_sep)\|>|<(end_of_turn|turn\||\|tool_response|/s|seed:eos|sep|.end.of.sentence.)>"
)


def chat_with(thought, calls):
    reasoning = {"reasoning": thought} if thought else {}
    messages = [{"role": "user", "content": "Is it cold in Oslo?"}]
    if calls:
        messages += [{"role": "assistant", "content": "", "tool_calls": [CALL], **reasoning}]
        messages += [{"role": "tool", "content": "Snow"}]
    messages += [{"role": "assistant", "content": ANSWER, **reasoning}]
    return {"messages": messages, "tools": TOOLS if calls else None}


def learned_runs(example):
    """Each with the tokens before it."""
    tokens, labels = (each[0].tolist() for each in example.values())
    for run in re.finditer("1+", "".join(str(int(label >= 0)) for label in labels)):
        yield tokens[: run.start()], tokens[run.start() : run.end()]


def read_back(flags, model, tokenizer, chat, prompt, reply):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager

    names = flags.tool_call_parser, flags.reasoning_parser
    kind = ParserManager.get_parser(*names, enable_auto_tools=True)
    if kind is None:
        return "", tokenizer.decode(reply[:-1], skip_special_tokens=True).strip(), []
    settings = chat.get("chat_template_kwargs") or {}
    request = ChatCompletionRequest.model_validate(chat | {"messages": chat["messages"][:1]})
    parser = kind(tokenizer, request.tools, model_config=model, chat_template_kwargs=settings)
    request = parser.adjust_request(request)
    parser.set_prompt_token_ids(prompt)
    skips = request.skip_special_tokens is not False
    text = tokenizer.decode(reply[:-1], skip_special_tokens=skips)
    reasoning, content, calls = parser.parse(text, request, True, reply)
    made = [(call.name, json.loads(call.arguments)) for call in calls or ()]
    return (reasoning or "").strip(), (content or "").strip(), made


def outcomes(folder, template):
    """For chats with and without reasoning and a call: "learned", a refusal or a fault."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.tokenizers import cached_tokenizer_from_config

    from tests.engine.test_parsers import parsed

    write_speaker(folder, DIALECTS["LFM2" if "LFM" in folder.name else "Llama 3"], template)
    tokenizer = hf.load_tokenizer(folder)
    markers = sorted({found[0] for found in ENDS.finditer(template)})
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.save_pretrained(folder)
    ends = [2, *tokenizer.convert_tokens_to_ids(markers)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    flags = parsed(folder)
    model, found = AsyncEngineArgs.from_cli_args(flags).create_model_config(), {}
    for thought, calls in [(THOUGHT, True), (THOUGHT, False), ("", True), ("", False)]:
        chat = chat_with(thought, calls)
        if thought:
            chat["chat_template_kwargs"] = {"thinking": True, "enable_thinking": True}
        (folder / "chats").write_text(json.dumps(chat))
        try:
            (examples,) = hf.read_chats(folder / "chats", tokenizer)
        except ValueError as refusal:
            found[bool(thought), calls] = f"refused: {str(refusal).partition('trained on: ')[2]}"
            continue
        runs = [run for example in examples for run in learned_runs(example)]
        served = cached_tokenizer_from_config(model)
        turns = [read_back(flags, model, served, chat, *run) for run in runs]
        right = [(thought, "", [("weather", {"city": "Oslo"})])] * calls + [(thought, ANSWER, [])]
        stops = all([t in ends for t in reply].index(True) == len(reply) - 1 for _, reply in runs)
        fault = f"wrong: {turns} from {[tokenizer.decode(reply) for _, reply in runs]}"
        found[bool(thought), calls] = "learned" if turns == right and stops else fault
    return found


def outcomes_of_all(folder, templates):
    return {name: outcomes(folder / name, text) for name, text in templates.items()}


@pytest.mark.slow
def test_every_chat_comes_back_or_is_refused(tmp_path):
    """It tries the templates beside the clone, if there are any, and ours in any case."""
    templates = {file.stem: file.read_text() for file in sorted(SHARED.glob("templates/*.jinja"))}
    found = in_fork(outcomes_of_all, tmp_path, templates | {"ours": DIALECTS["Qwen3"].template})
    for name, results in found.items():
        print(name, {kind: result for kind, result in results.items() if result != "learned"})
    results = [result for results in found.values() for result in results.values()]
    assert [result for result in results if result.startswith("wrong")] == []
    assert set(found["ours"].values()) == {"learned"}
    assert results.count("learned") > len(results) / 2
