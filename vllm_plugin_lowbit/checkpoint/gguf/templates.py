"""Chat templates: those that a GGUF file gives only by name, and the BOS that one may lack."""

import json
import re
from typing import NamedTuple

Around = tuple[str, str]  # What comes before a message's text, and after it.
OPENS_WITH_BOS = re.compile(r"\{\{-?\s*bos_token\s*-?\}\}")
MARKS_ANSWERS = re.compile(r"\{%-?\s*generation\s*-?%\}")


class Turns(NamedTuple):
    system: Around
    user: Around
    assistant: Around
    invitation: str | None = None  # It ends a prompt. By default, it is how an answer begins.
    joins_system: bool = False  # A system message goes inside the user's turn that follows.
    trims: tuple[str, ...] = ()  # The roles whose text loses the white space around it.


ROLES = ("system", "user", "assistant")


def _alike(before: str, after: str, trims: tuple[str, ...] = ()) -> Turns:
    system, user, assistant = ((before.format(role), after) for role in ROLES)
    return Turns(system, user, assistant, trims=trims)


def _mistral_v7(space: str) -> Turns:
    system = (f"[SYSTEM_PROMPT]{space}", "[/SYSTEM_PROMPT]")
    return Turns(system, (f"[INST]{space}", "[/INST]"), (space, "</s>"), "")


def _early_mistral(user: Around, space: str, trims: tuple[str, ...] = ()) -> Turns:
    return Turns(("", "\n\n"), user, (space, "</s>"), "", True, trims)


# By llama.cpp's names.
KNOWN = {
    "chatml": _alike("<|im_start|>{}\n", "<|im_end|>\n"),
    "llama3": _alike("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>", ROLES),
    "phi3": _alike("<|{}|>\n", "<|end|>\n"),
    "phi4": _alike("<|im_start|>{}<|im_sep|>", "<|im_end|>"),
    "zephyr": _alike("<|{}|>\n", "<|endoftext|>\n"),
    "falcon3": _alike("<|{}|>\n", "\n"),
    "gemma": Turns(
        ("", "\n\n"),
        ("<start_of_turn>user\n", "<end_of_turn>\n"),
        ("<start_of_turn>model\n", "<end_of_turn>\n"),
        joins_system=True,
        trims=ROLES,
    ),
    "deepseek": Turns(("", ""), ("### Instruction:\n", "\n"), ("### Response:\n", "\n<|EOT|>\n")),
    "mistral-v1": _early_mistral((" [INST] ", " [/INST]"), " "),
    "mistral-v3": _early_mistral(("[INST] ", "[/INST]"), " ", ("assistant",)),
    "mistral-v3-tekken": _early_mistral(("[INST]", "[/INST]"), ""),
    "mistral-v7": _mistral_v7(" "),
    "mistral-v7-tekken": _mistral_v7(""),
}
TEMPLATE = """\
{%- set around = AROUND %}
{%- set held = namespace(text='') %}
{%- for message in messages %}
    {%- set role = message['role'] %}
    {%- if role not in around or message['content'] is not string %}
        {{- raise_exception('This template takes only text from system, user and assistant. '
            ~ 'Name another with --chat-template.') }}
    {%- endif %}
    {%- set text = message['content'] | trim if role in TRIMS else message['content'] %}
    {%- if role == 'system' and JOINS %}
        {%- set held.text = held.text ~ text ~ around[role][1] %}
    {%- elif role == 'user' %}
        {{- around[role][0] ~ held.text ~ text ~ around[role][1] }}
        {%- set held.text = '' %}
    {%- else %}
        {{- around[role][0] ~ text ~ around[role][1] }}
    {%- endif %}
{%- endfor %}
{%- if held.text %}{{ around['user'][0] ~ held.text ~ around['user'][1] }}{% endif %}
{%- if add_generation_prompt %}{{ INVITATION }}{% endif %}"""


def _literal(value: object) -> str:
    """Jinja reads JSON's strings, lists and booleans."""
    return json.dumps(value, ensure_ascii=False)


def problem_with(stored: str) -> str | None:
    if stored.strip() in KNOWN or "{{" in stored or "{%" in stored:
        return None
    return (
        f"The file's chat template is only the name {stored!r:.60}, which lowbit does not know. "
        "For chats, give a template with --chat-template."
    )


def as_jinja(stored: str) -> str:
    """An unknown name becomes a template that says so, since plain prompts do not need one."""
    if problem := problem_with(stored):
        return f"{{{{ raise_exception({_literal(problem)}) }}}}"
    if not (turns := KNOWN.get(stored.strip())):
        return stored
    values = {
        "AROUND": {role: getattr(turns, role) for role in ROLES},
        "TRIMS": turns.trims,
        "JOINS": turns.joins_system,
        "INVITATION": turns.assistant[0] if turns.invitation is None else turns.invitation,
    }
    return re.sub("|".join(values), lambda name: _literal(values[name[0]]), TEMPLATE)


# Below, the newline after a tag is not printed. It lets the template start on a line of its own.


def with_variable(template: str, name: str, value: str) -> str:
    if name not in template:
        return template
    return f"{{% set {name} = {_literal(value)} %}}\n{template}"


def with_one_bos(template: str, bos: str) -> str:
    """llama.cpp adds the BOS to a chat that lacks it, where vLLM and transformers never do."""
    if "bos_token" not in template and bos not in template:
        return f"{{{{ bos_token }}}}{{# The file asks for a BOS. #}}\n{template}"
    # The places of marked answers would be lost in the block below.
    if OPENS_WITH_BOS.match(template) or template.startswith(bos) or MARKS_ANSWERS.search(template):
        return template
    body = template.removesuffix("\n")
    return (
        f"{{% set whole_chat %}}\n{body}{{%+ endset %}}"
        "{{ '' if whole_chat.lstrip().startswith(bos_token) else bos_token }}{{ whole_chat }}"
    )
