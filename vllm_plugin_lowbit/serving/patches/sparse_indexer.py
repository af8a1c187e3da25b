"""On our CPU platform, builds DeepSeek's models with our indexer.

vLLM's rounds to FP8 and scores with a GPU's kernels. This can go when it is a pluggable layer.
"""

from typing import TypeVar

from vllm.model_executor.models import deepseek_v2

Indexer = TypeVar("Indexer", bound=type)


def as_deepseeks_indexer(ours: Indexer) -> Indexer:
    vars(deepseek_v2)["Indexer"] = ours
    return ours
