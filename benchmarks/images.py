"""Asks SmolVLM about a drawing, beside transformers in fp32: the wait, and what rounding costs.

python -m benchmarks.images
"""

import argparse
import time
from statistics import median

import torch
import transformers
from rich.console import Console
from rich.table import Table
from vllm import LLM, SamplingParams

from benchmarks.measure import machine
from tests.support.drawings import SMOL_VLM, asked_about, drawing

QUESTION, ANSWER_TOKENS = "Describe this picture in detail.", 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    options = {"lowbit": {"weights": given.weights}}
    llm = LLM(SMOL_VLM, quantization="lowbit", max_logprobs=-1, additional_config=options)
    processor = transformers.AutoProcessor.from_pretrained(SMOL_VLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    prompt, table = asked_about(processor, QUESTION), Table(title=machine())
    for title in ("lowbit, s", "transformers, s", "ratio", "KL divergence", "same answer"):
        table.add_column(title)
    ratios = []
    for number in range(given.rounds):
        image = drawing(number)  # A new one, or a cache would answer.
        request = {"prompt": prompt, "multi_modal_data": {"image": image}}
        start = time.perf_counter()
        llm.generate(request, SamplingParams(max_tokens=1), use_tqdm=False)
        ours = time.perf_counter() - start
        clock = FirstToken()
        inputs = processor(text=prompt, images=image, return_tensors="pt")
        settings = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        exact = model.generate(**inputs, **settings, max_new_tokens=ANSWER_TOKENS, streamer=clock)
        whole = SamplingParams(
            temperature=0, max_tokens=ANSWER_TOKENS, logprobs=-1, detokenize=False
        )
        answer = llm.generate(request, whole, use_tqdm=False)[0].outputs[0]
        expected = exact.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        ratios.append(clock.seconds / ours)
        cells = f"{ours:.1f}", f"{clock.seconds:.1f}", f"{ratios[-1]:.2f}x"
        divergence = mean_divergence(answer, expected, exact.logits)
        table.add_row(*cells, f"{divergence:.5f}", str(list(answer.token_ids) == expected))
    Console(width=120).print(table, f"The median ratio is {median(ratios):.2f}x.")


class FirstToken(transformers.generation.BaseStreamer):
    def __init__(self) -> None:
        self._times = [time.perf_counter()]

    def put(self, value: torch.Tensor) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        self.seconds = self._times[2] - self._times[0]  # The prompt comes first.


def mean_divergence(answer, expected: list[int], logits: tuple[torch.Tensor, ...]) -> float:
    """Over the tokens that follow the same beginning."""
    sums = []
    for own, theirs, listed, row in zip(
        answer.token_ids, expected, answer.logprobs, logits, strict=False
    ):
        exact = row[0].log_softmax(-1)
        ours = torch.tensor([listed[token].logprob for token in range(len(exact))])
        sums.append(float((exact.exp() * (exact - ours)).sum()))
        if own != theirs:
            break
    return sum(sums) / len(sums)


if __name__ == "__main__":
    main()
