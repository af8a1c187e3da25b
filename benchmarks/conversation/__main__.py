"""Times one conversation, with and without speculation, beside llama.cpp and ik_llama.cpp.

python -m benchmarks.conversation MODEL DRAFT --llama-cpp BUILD/bin --ik-llama-cpp BUILD/bin
"""

import argparse
import contextlib
import tempfile
import time
import tomllib
from collections import defaultdict
from pathlib import Path

import openai
from rich.console import Console
from rich.table import Table
from tqdm import tqdm

from benchmarks import chart
from benchmarks.conversation.servers import PEER_FLAGS, Answer, ask, lowbit_server, peer_server
from benchmarks.measure import SETTLE_SECONDS, machine

PROMPTS = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text())
TITLES = {"editing": "Editing code or text", "answering": "Answering from a text", "chat": "Chat"}
TEMPERATURES = (0, 0.7)
BASELINE = "lowbit", "off"

Server = tuple[str, str]  # An engine, and how it speculates.
Cell = tuple[str, float]  # A kind of prompt, and a temperature.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("draft", type=Path)
    for name in PEER_FLAGS:
        flag = "--" + name.replace("_", "-").replace(".", "-")
        parser.add_argument(flag, dest=name, type=Path, metavar="FOLDER", help="of its programs")
    parser.add_argument("--tokens", type=int, default=64, help="the most in an answer")
    parser.add_argument("--chart", type=Path, help="the SVG or PNG file to draw")
    given = parser.parse_args()
    programs = [vars(given)[name] / "llama-server" for name in PEER_FLAGS if vars(given)[name]]
    for path in (given.model, given.draft, *programs):
        if not path.exists():
            parser.error(f"{path} does not exist")
    if given.tokens < 2:
        parser.error("--tokens must be at least 2")
    return given


def start_servers(
    given: argparse.Namespace, stack: contextlib.ExitStack
) -> dict[Server, openai.OpenAI]:
    logs, draft = Path(stack.enter_context(tempfile.TemporaryDirectory())), given.draft.absolute()
    ours = {"off": {"speculation": "off"}, "default": {}, "draft": {"draft": str(draft)}}
    servers = {("lowbit", way): lowbit_server(given.model, logs / way, **ours[way]) for way in ours}
    for name, ways in PEER_FLAGS.items():
        for way, flags in ways.items() if vars(given)[name] else ():
            program, log = vars(given)[name] / "llama-server", logs / f"{name} {way}"
            drafting = ["-md", str(draft)] if way == "draft" else []
            servers[name, way] = peer_server(program, given.model, log, *flags.split(), *drafting)
    return {name: stack.enter_context(server) for name, server in servers.items()}


def measure(clients: dict[Server, openai.OpenAI], tokens: int) -> dict[Server, dict[Cell, float]]:
    """Tokens a second. The servers take turns at each prompt, and the kinds are mixed."""
    answers: dict[Server, dict[Cell, list[Answer]]] = {name: defaultdict(list) for name in clients}
    for client in clients.values():
        ask(client, "Count to twenty.", 0, 16)
    turns = [
        (kind, prompt, temperature)
        for number, prompts in enumerate(zip(*PROMPTS.values(), strict=True))
        for kind, prompt in zip(PROMPTS, prompts, strict=True)
        for temperature in TEMPERATURES[:: -1 if number % 2 else 1]  # The second finds a cache.
    ]
    for number, (kind, prompt, temperature) in enumerate(tqdm(turns, unit=" prompts")):
        for name in list(clients)[:: -1 if number % 2 else 1]:
            time.sleep(SETTLE_SECONDS)
            answers[name][kind, temperature].append(ask(clients[name], prompt, temperature, tokens))
        texts = {answers[n][kind, temperature][-1].text for n in clients if n[0] == "lowbit"}
        if len(texts) > 1:
            raise SystemExit(f"Speculation changed an answer: {texts}")
    return {
        name: {
            cell: sum(each.tokens for each in own) / sum(each.seconds for each in own)
            for cell, own in cells.items()
        }
        for name, cells in answers.items()
    }


def main() -> None:
    given = parse_arguments()
    with contextlib.ExitStack() as stack:
        rates = measure(start_servers(given, stack), given.tokens)
    cells = [(kind, temperature) for kind in PROMPTS for temperature in TEMPERATURES]
    table = Table("engine", "speculation", *(f"{kind} at {degree}" for kind, degree in cells))
    table.title = f"Tokens a second; {given.model.stem}; {machine()}"
    for name, own in rates.items():
        table.add_row(*name, *(f"{own[c]:.1f} ({own[c] / rates[BASELINE][c]:.2f}x)" for c in cells))
    Console(width=170).print(table)
    if given.chart:
        groups = {"default flags": ["default"], "best speculation": ["default", "lookup", "draft"]}
        engines = dict.fromkeys(engine for engine, _ in rates)
        panels = {
            title: {
                group: {
                    engine: max(rates[engine, w][kind, 0] for w in ways if (engine, w) in rates)
                    for engine in engines
                }
                for group, ways in groups.items()
            }
            for kind, title in TITLES.items()
        }
        chart.draw(panels, f"{table.title}; greedy", given.chart)


if __name__ == "__main__":
    main()
