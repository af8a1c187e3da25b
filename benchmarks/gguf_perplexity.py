"""A GGUF file's perplexity through the engine, beside llama.cpp's on the same file and text.

    python -m benchmarks.gguf_perplexity FILE.gguf PATH/TO/llama-perplexity

Each side tokenizes the text itself, and scores the second half of each chunk as llama.cpp does.
"""

import argparse
import math
import re
import subprocess
import tempfile
from pydoc_data.topics import topics

from vllm import LLM, SamplingParams

from benchmarks.perplexity import TOPICS

CHUNK, CHUNKS = 512, 16


def llama_cpp(program: str, file: str, text: str) -> float:
    with tempfile.NamedTemporaryFile("w") as passage:
        passage.write(text)
        passage.flush()
        sizes = ["-c", str(CHUNK), "--chunks", str(CHUNKS)]
        command = [program, "-m", file, "-f", passage.name, "--no-escape", *sizes]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    return float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])


def engine(file: str, text: str, **options: object) -> float:
    llm = LLM(file, quantization="lowbit", **options)
    tokenizer = llm.get_tokenizer()
    tokens, start = tokenizer.encode(text), tokenizer.encode("")[:1]
    chunks = [start + tokens[i * CHUNK + len(start) : (i + 1) * CHUNK] for i in range(CHUNKS)]
    prompts = [{"prompt_token_ids": chunk} for chunk in chunks]
    logprobs = [
        output.prompt_logprobs[position][output.prompt_token_ids[position]].logprob
        for output in llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
        for position in range(CHUNK // 2 + 1, CHUNK)
    ]
    return math.exp(-sum(logprobs) / len(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("llama_perplexity")
    arguments = parser.parse_args()
    text = " ".join(word for name in TOPICS for word in topics[name].split())
    theirs = llama_cpp(arguments.llama_perplexity, arguments.file, text)
    ours = engine(arguments.file, text)
    print(f"lowbit {ours:.3f}, llama.cpp {theirs:.3f}: {ours / theirs - 1:+.2%}")


if __name__ == "__main__":
    main()
