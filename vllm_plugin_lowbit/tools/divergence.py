"""The figures that compare two models' predictions, each with its standard error."""

from typing import Any

import torch

RESAMPLES = 200
SCORES = 4  # For each token.
ROWS_IN_DOUBLES = 4  # At a time. Each takes several copies, which leave holes in the heap.
RUN = 32  # Neighbouring tokens are alike, so they are drawn together.


def scores_of(logits: torch.Tensor, expected: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """For each token: both models' losses, the KL divergence, and whether their choices agree."""
    # Small results that were kept between the copies would keep their holes from joining.
    scores = torch.empty(len(logits), SCORES, dtype=torch.float64)
    parts = (each.split(ROWS_IN_DOUBLES) for each in (scores, logits, expected, targets))
    for out, *rows in zip(*parts, strict=True):
        out.copy_(_scores_of_rows(*rows))
    return scores


def _scores_of_rows(
    logits: torch.Tensor, expected: torch.Tensor, targets: torch.Tensor
) -> torch.Tensor:
    width = min(logits.shape[1], expected.shape[1])  # One may pad its vocabulary.
    own, other = (each[:, :width].double().log_softmax(1) for each in (logits, expected))
    for role, logprobs in (("model", own), ("reference", other)):
        if logprobs.isnan().any():
            raise ValueError(f"The {role} gives logits that are not finite. It may be damaged.")
    losses = (-each.gather(1, targets.to(each.device)[:, None])[:, 0] for each in (own, other))
    divergence = (other.exp() * (other - own)).nansum(1).clamp(min=0)
    return torch.stack([*losses, divergence, own.argmax(1) == other.argmax(1)], 1).cpu()


def summarize(scores: torch.Tensor) -> dict[str, Any]:
    """The errors come from a seeded bootstrap over runs of tokens."""
    count, random = len(scores), torch.Generator().manual_seed(0)
    run = max(min(RUN, count // RUN), 1)
    starts = torch.randint(count, (RESAMPLES, count // run, 1), generator=random)
    resampled = [_figures(scores[(each + torch.arange(run)).flatten() % count]) for each in starts]
    pairs = zip(_figures(scores).tolist(), torch.stack(resampled).std(0).tolist(), strict=True)
    names = "perplexity", "perplexity", "mean", "p99", "equal_first_choices"
    own, other, mean, highest, equal = (
        {name: value, f"{name}_error": error}
        for name, (value, error) in zip(names, pairs, strict=True)
    )
    return {"model": own, "reference": other, "kl_divergence": mean | highest, **equal}


def _figures(scores: torch.Tensor) -> torch.Tensor:
    own, other, divergence, equal = scores.mean(0)
    return torch.stack([own.exp(), other.exp(), divergence, scores[:, 2].quantile(0.99), equal])
