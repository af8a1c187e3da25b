"""`lowbit compare`: how far are a model's predictions from a reference's?"""

import gc
import tempfile
from collections.abc import Callable, Iterable, Iterator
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
        self._name, self._weights, checkpoint = name, weights, open_checkpoint(name)
        self._contents = contents = checkpoint.read()
        if weights != "keep" and not contents.format.stores_floats:
            raise ValueError(
                f"{name} is quantized already or is a GGUF, so the engine would not round it to "
                f"{weights}. Leave out that flag."
            )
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
    model: str,
    reference: str,
    text: Path | None,
    context: int,
    most_windows: int | None,
    weights: Weights,
    reference_weights: Weights,
    activations: Activations,
    track: Track = lambda windows, name: windows,
) -> dict[str, Any]:
    words = windows.read_text(text) if text else windows.built_in_text()
    ours, theirs = Contender(model, weights), Contender(reference, reference_weights)
    longest = [getattr(each.config, "max_position_embeddings", context) for each in (ours, theirs)]
    count = most_windows or (None if text else windows.BUILT_IN_WINDOWS)
    tokens = windows.cut(words, theirs.tokenizer, min(context, *longest), count)
    windows.check_same_tokens(tokens, ours.tokenizer, theirs.tokenizer)

    targets = tokens[:, windows.first_scored(tokens) + 1 :]
    # Small results that are made and kept among the logits would keep the heap from shrinking.
    scores = torch.empty(*targets.shape, SCORES, dtype=torch.float64)
    with tempfile.TemporaryFile() as file:
        expected = _set_aside(theirs.predict(tokens, activations, track), file)
        gc.collect()  # A model refers to itself.
        host.release_freed_memory()
        pairs = zip(ours.predict(tokens, activations, track), expected, strict=True)
        for window, (own, other) in enumerate(pairs):
            outs, following = (each[window].split(TOKENS_AT_A_TIME) for each in (scores, targets))
            for out, *chunk in zip(outs, own.logits(), other.logits(), following, strict=True):
                out.copy_(scores_of(*chunk))
            host.release_freed_memory()
    report = summarize(scores.flatten(0, 1))
    report["model"] = ours.report | report["model"]
    report["reference"] = theirs.report | report["reference"]
    report |= {"tokens": targets.numel(), "windows": len(tokens), "context": tokens.shape[1]}
    return report


def _set_aside(predictions: Iterator[Predictions], file: IO[bytes]) -> Iterator[Predictions]:
    """Writes them all at once, and then reads them back one at a time."""
    count = 0
    for last in predictions:
        with writing(Path(tempfile.gettempdir())):
            file.write(last.hidden.cpu().view(torch.uint8).numpy().data)
            file.flush()
        count += 1
    file.seek(0)

    def read_next() -> Predictions:
        hidden = torch.frombuffer(bytearray(file.read(last.hidden.nbytes)), dtype=last.hidden.dtype)
        return last._replace(hidden=hidden.view(last.hidden.shape).to(last.hidden.device))

    return (read_next() for _ in range(count))


def _held_bytes(model: PreTrainedModel) -> int:
    """A tied head counts once."""
    tensors = (*model.parameters(), *model.buffers())
    return sum({each.data_ptr(): each.nbytes for each in tensors}.values())
