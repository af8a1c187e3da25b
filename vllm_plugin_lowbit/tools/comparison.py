"""`lowbit compare`: how far are a model's predictions from a reference's?"""

import gc
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from transformers import PreTrainedModel

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.checkpoint.opening import open_checkpoint
from vllm_plugin_lowbit.checkpoint.staging import writing
from vllm_plugin_lowbit.formats import advice_on_serving
from vllm_plugin_lowbit.hf.deferred_logits import deferring, is_deferred
from vllm_plugin_lowbit.hf.loading import build_model
from vllm_plugin_lowbit.options import Activations, Weights
from vllm_plugin_lowbit.tools import logger, windows
from vllm_plugin_lowbit.tools.divergence import SCORES, scores_of, summarize

TOKENS_AT_A_TIME = 64
# Is given the windows and a model's name, and passes the windows on. It may show the progress.
Track = Callable[[torch.Tensor, str], Iterable[torch.Tensor]]


class Predictions(NamedTuple):
    """A window's last hidden states and the head, which are far smaller than its logits."""

    hidden: torch.Tensor
    head: Any

    def logits(self) -> Iterator[torch.Tensor]:
        return map(self.head, self.hidden.split(TOKENS_AT_A_TIME))


class Contender:
    """It is opened and checked at once, but loaded only while it predicts."""

    def __init__(self, name: str, weights: Weights) -> None:
        checkpoint = open_checkpoint(name)
        self._contents = contents = checkpoint.read()
        weights = weights if contents.format.stores_floats else "keep"
        self._name, self._weights = name, weights
        if contents.warning:
            logger.warning(contents.warning)
        self.tokenizer, self.config = checkpoint.tokenizer(), contents.config.get_text_config()
        self.report: dict[str, Any] = {
            "name": name,
            "format": contents.format.quant_method,
            "weights": weights,
            "serving": advice_on_serving(contents.format, weights),
            "file_bytes": sum(file.stat().st_size for file in checkpoint.files()),
        }

    def predict(
        self, tokens: torch.Tensor, activations: Activations, track: Track
    ) -> Iterator[Predictions]:
        contents = self._contents._replace(warning=None)
        model = build_model(self._name, contents, None, None, activations, self._weights, True)
        self.report["memory_bytes"] = _held_bytes(model)
        for window in track(tokens, Path(self._name).name):
            with deferring(0):
                logits = model(window[None].to(model.device), use_cache=False).logits
            rows, head = logits, torch.clone
            if is_deferred(logits):
                rows, head = logits.hidden, logits.head
            yield Predictions(rows[0, windows.first_scored(tokens) : -1].clone(), head)


@torch.no_grad()
def compare(
    models: Sequence[str],
    reference: str,
    text: Path | None,
    context: int,
    most_windows: int | None,
    weights: Weights,
    reference_weights: Weights,
    activations: Activations,
    track: Track = lambda windows, name: windows,
) -> list[dict[str, Any]]:
    """A report for each model. `weights` rounds those that are not quantized."""
    words = windows.read_text(text) if text else windows.built_in_text()
    candidates = _contenders(models, weights)
    (theirs,) = _contenders([reference], reference_weights)
    longest = [getattr(x.config, "max_position_embeddings", context) for x in (*candidates, theirs)]
    count = most_windows or (None if text else windows.BUILT_IN_WINDOWS)
    tokens = windows.cut(words, theirs.tokenizer, min(context, *longest), count)
    for ours in candidates:
        windows.check_same_tokens(tokens, ours.tokenizer, theirs.tokenizer)

    targets, reports = tokens[:, windows.first_scored(tokens) + 1 :], []
    sizes = {"tokens": targets.numel(), "windows": len(tokens), "context": tokens.shape[1]}
    with tempfile.TemporaryFile() as file:
        read_expected = _set_aside(theirs.predict(tokens, activations, track), file)
        for ours in candidates:
            gc.collect()  # A model refers to itself.
            host.release_freed_memory()
            report = _scored(ours.predict(tokens, activations, track), read_expected(), targets)
            report["model"] = ours.report | report["model"]
            report["reference"] = theirs.report | report["reference"]
            reports.append(report | sizes)
    return reports


def _contenders(names: Sequence[str], weights: Weights) -> list[Contender]:
    contenders = [Contender(name, weights) for name in names]
    if all(contender.report["weights"] != weights for contender in contenders):
        raise ValueError(
            f"{names[0]} is quantized already or is a GGUF, so the engine would not round it to "
            f"{weights}. Leave out that flag."
        )
    return contenders


def _scored(
    predicted: Iterator[Predictions], expected: Iterator[Predictions], targets: torch.Tensor
) -> dict[str, Any]:
    # Small results that are made and kept among the logits would keep the heap from shrinking.
    scores = torch.empty(*targets.shape, SCORES, dtype=torch.float64)
    for window, (own, other) in enumerate(zip(predicted, expected, strict=True)):
        outs, following = (each[window].split(TOKENS_AT_A_TIME) for each in (scores, targets))
        for out, *chunk in zip(outs, own.logits(), other.logits(), following, strict=True):
            out.copy_(scores_of(*chunk))
        host.release_freed_memory()
    return summarize(scores.flatten(0, 1))


def _set_aside(
    predictions: Iterator[Predictions], file: IO[bytes]
) -> Callable[[], Iterator[Predictions]]:
    """Writes them all at once. The result reads them back, one at a time."""
    count = 0
    for last in predictions:
        with writing(Path(tempfile.gettempdir())):
            file.write(last.hidden.cpu().view(torch.uint8).numpy().data)
            file.flush()
        count += 1

    def read_all() -> Iterator[Predictions]:
        like = last.hidden
        file.seek(0)
        for _ in range(count):
            hidden = torch.frombuffer(bytearray(file.read(like.nbytes)), dtype=like.dtype)
            yield last._replace(hidden=hidden.view(like.shape).to(like.device))

    return read_all


def _held_bytes(model: PreTrainedModel) -> int:
    """A tied head counts once."""
    tensors = (*model.parameters(), *model.buffers())
    return sum({each.data_ptr(): each.nbytes for each in tensors}.values())
