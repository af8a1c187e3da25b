"""Times the grammar that holds tool calls to their schemas, on one thread."""

import argparse
import json
import time

import xgrammar
from rich.console import Console
from rich.table import Table
from transformers import AutoTokenizer

from vllm_plugin_lowbit.chat.call_form import HERMES, Call
from vllm_plugin_lowbit.chat.dialect import Dialect
from vllm_plugin_lowbit.chat.styles import as_json
from vllm_plugin_lowbit.serving.chat.grammar import calls_format, compilable

PROSE = "The kettle had boiled twice before anyone came down to breakfast.\n" * 50


def schema(number: int) -> dict:
    fields = {
        "text": {"type": "string"},
        f"count_{number}": {"type": "integer"},
        "mode": {"type": "string", "enum": ["append", "replace"]},
        "labels": {"type": "array", "items": {"type": "string"}},
    }
    return {"type": "object", "properties": fields, "required": ["text"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-4.0-350m")
    tokenizer = AutoTokenizer.from_pretrained(parser.parse_args().model)
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    mask = xgrammar.allocate_token_bitmask(1, vocabulary.vocab_size)
    table = Table("tools", "compiling, s", "a token of text, ms", "a token of a call, ms")
    for count in (1, 20):
        schemas = {f"tool_{number}": schema(number) for number in range(count)}
        start = time.process_time()
        grammar = as_json(calls_format(Dialect(calls=HERMES), schemas, False, False))
        compiler = xgrammar.GrammarCompiler(vocabulary, max_threads=1)
        compiled = compiler.compile_structural_tag(json.dumps(compilable(json.loads(grammar))))
        matcher, times = xgrammar.GrammarMatcher(compiled), [time.process_time() - start]
        for text in (PROSE, HERMES.write([Call("tool_0", {"text": PROSE})])):
            tokens, start = tokenizer.encode(text, add_special_tokens=False), time.process_time()
            for token in tokens:
                matcher.fill_next_token_bitmask(mask)
                if not matcher.accept_token(token):
                    raise RuntimeError(f"The grammar refuses token {token} of a right answer.")
            times.append(1000 * (time.process_time() - start) / len(tokens))
        table.add_row(str(count), *(f"{figure:.3f}" for figure in times))
    Console().print(table)


if __name__ == "__main__":
    main()
