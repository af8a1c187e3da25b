"""An MTP layer is one more layer of its model's kind. So it is built as a model of one layer."""

import re
from collections.abc import Mapping
from typing import Any

STORED_PREFIX = re.compile(r".*?(mtp\.(layers\.\d+\.)?|layers\.\d+\.)")
# It has experts if any layer has, and chooses its own keys for sparse attention.
WHERE_PRESENT = {
    "first_k_dense_replace": 0,
    "mlp_only_layers": [],
    "num_nextn_predict_layers": 0,
    "index_topk_pattern": None,
    "indexer_types": ["full"],
}


def within_layer(name: str) -> str:
    """The rest of a tensor's name, which a layer of the model and an MTP layer have in common."""
    return STORED_PREFIX.sub("", name, count=1)


def changes_for_one_layer(config: Mapping[str, Any]) -> dict[str, Any]:
    layers = config["num_hidden_layers"]
    by_layer = {
        key: [value[-1].replace("linear_attention", "full_attention")]
        for key, value in config.items()
        if key.endswith("_types") and isinstance(value, list) and len(value) == layers
    }
    others = {key: value for key, value in WHERE_PRESENT.items() if key in config}
    return by_layer | others | {"num_hidden_layers": 1, "tie_word_embeddings": False}
