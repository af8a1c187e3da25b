"""What a model writes around its reasoning, its answer and its calls, as its template shows it."""

import itertools
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm_plugin_lowbit.chat.call_form import (
    CALLS,
    IDS,
    IDS_WITH_NAMES,
    KNOWN,
    MARKER,
    CallForm,
)
from vllm_plugin_lowbit.chat.template import (
    ANSWER,
    ASK,
    QUESTION,
    RESULT,
    SETTINGS,
    THOUGHT,
    Message,
    Template,
    assistant,
    round_of_calls,
)

PIECE = re.compile(rf"{MARKER.pattern}|.", re.DOTALL)


class Thinking(NamedTuple):
    opening: str
    closing: str

    def is_open(self, prompt: str) -> bool:
        """A marker after the opening closes it, or ends a turn that merely spoke of it."""
        _, opening, rest = prompt.rpartition(self.opening)
        return bool(opening) and not MARKER.search(rest)

    def is_closed(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing)


# For templates that leave reasoning out of past turns, and only mention its markers.
USUAL_THINKING = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class Dialect:
    thinking: Thinking | None = None
    before_answer: str = ""
    after_answer: str = ""
    ending: str = ""  # What every turn has before the token that stops the model.
    calls: CallForm | None = None
    samples: tuple[str, ...] = ()  # One call as the model writes it, and then two if it can.
    drops_calls: bool = False  # Whether the template leaves the calls of past turns out.
    drops_reasoning: bool = False  # And the reasoning that led to them.
    hides_results: bool = False  # Whether it writes a tool's result as if the user had said it.
    prompt_opens_call: bool = False  # Then a first call starts with its head.
    ids_hold_names: bool = False  # Whether a call's id is all that it writes of the tool's name.


def learn_dialect(template: Template) -> Dialect:
    thinking = _thinking(template)
    answer = _turn(template, assistant(ANSWER), thinking) or ""
    before, _, after = answer.partition(ANSWER) if ANSWER in answer else ("", "", "")
    samples = _samples(template, thinking)
    ending = _common_end(after, samples[0]) if samples else after
    samples = tuple(sample.removesuffix(ending) for sample in samples)
    dialect = Dialect(thinking, before.lstrip(), after.removesuffix(ending).strip(), ending.strip())
    if not samples:
        return _with_known_form(template, dialect)
    by_id = CALLS[0].name not in (_turn(template, assistant(ids=IDS[:1]), thinking) or "")
    form, dialect = CallForm.of(samples[-1]), replace(dialect, ids_hold_names=by_id)
    if form and not form.opening:
        form = replace(form, opening=form.between) if form.between else None
        dialect = replace(dialect, prompt_opens_call=True)
    return replace(dialect, calls=form, samples=samples)


def _thinking(template: Template) -> Thinking | None:
    for settings in SETTINGS:
        for message in (
            assistant(ANSWER, thought=THOUGHT),
            assistant(ids=IDS[:1], thought=THOUGHT),
        ):
            text = template.render([ASK, message], **settings) or ""
            before, thought, after = text.rpartition(QUESTION)[2].partition(THOUGHT)
            openings, closing = list(MARKER.finditer(before)), MARKER.match(after.lstrip())
            if thought and openings and closing:
                return Thinking(before[openings[-1].start() :].rstrip(), closing[0])
    return next((usual for usual in USUAL_THINKING if _mentions(template, usual)), None)


def _mentions(template: Template, thinking: Thinking) -> bool:
    return any(marker in template.source for marker in thinking)


def _samples(template: Template, thinking: Thinking | None) -> tuple[str, ...]:
    for ids in (IDS, IDS_WITH_NAMES):
        one, two = (_turn(template, assistant(ids=ids[:count]), thinking) for count in (1, 2))
        if one and CALLS[0].name in one:
            return (one, two) if two and CALLS[1].name in two else (one,)
    return ()


def _turn(template: Template, message: Message, thinking: Thinking | None) -> str | None:
    """What the model would write for this message, after any reasoning."""
    prompt, whole = (template.render(chat) for chat in ([ASK], [ASK, message]))
    if prompt is None or whole is None:
        return None
    prompt, whole = (text.rpartition(QUESTION)[2] for text in (prompt, whole))
    return after_reasoning(template.until_end(beyond(prompt, whole)), thinking)


def beyond(prompt: str, whole: str) -> str:
    """What a finished turn adds to its prompt, whose end may differ from how the turn begins."""
    if whole.startswith(prompt):
        return whole.removeprefix(prompt)
    pieces = PIECE.findall(prompt)
    loosely = r"\s*".join(re.escape(piece) for piece in pieces if not piece.isspace())
    if same := re.match(rf"\s*{loosely}", whole):  # But for blanks.
        return whole[same.end() :].removeprefix(prompt[len(prompt.rstrip()) :])
    shared = _common_start(pieces, PIECE.findall(whole))
    while shared and (shared[-1].isalnum() or shared[-1] == " "):  # These agree only by chance.
        shared.pop()
    return whole.removeprefix("".join(shared))


def after_reasoning(turn: str, thinking: Thinking | None) -> str:
    if thinking and re.match(rf"\s*({'|'.join(map(re.escape, thinking))})", turn):
        return turn.partition(thinking.closing)[2]
    return turn


def _common_start(first: list[str], second: list[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [piece for piece, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _common_end(first: str, second: str) -> str:
    backwards = _common_start(PIECE.findall(first)[::-1], PIECE.findall(second)[::-1])
    return "".join(backwards[::-1])


def _with_known_form(template: Template, dialect: Dialect) -> Dialect:
    chat = template.render(round_of_calls(IDS[:1])) or ""
    if CALLS[0].name in chat.rpartition(QUESTION)[2]:  # It writes calls past the end of a turn.
        return dialect
    markers = {form: MARKER.findall(form.opening)[0] for form in KNOWN}
    forms = [form for form in KNOWN if markers[form] in template.source]
    forms += [form for form in KNOWN if template.is_token(markers[form])]
    said, returned = (
        template.render([ASK, assistant(ANSWER), {"role": role, "content": RESULT}])
        for role in ("user", "tool")
    )
    reasoned = template.render([ASK, assistant(ids=IDS[:1], thought=THOUGHT)]) or ""
    dialect = replace(dialect, drops_calls=True, drops_reasoning=THOUGHT not in reasoned)
    dialect = replace(dialect, hides_results=said == returned)
    if not forms:
        return dialect
    samples = (forms[0].write(CALLS[:1]), forms[0].write(CALLS))
    return replace(dialect, calls=forms[0], samples=samples)
