"""BERT and its kin in GGUF. RoBERTa and XLM-R are stored as BERT, with positions from 0."""

from typing import Literal

import torch
from pydantic import Field

from vllm_plugin_lowbit.checkpoint.gguf.places import Config, Family, Shapes
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings, Size

POOLER, CLASSIFIER = "cls", "cls.output"


class EncoderSettings(Settings):
    is_causal: Literal[False] = Field(False, alias="attention.causal")
    activation: Literal["gelu"] = Field("gelu", alias="hidden_activation")
    label_names: list[str] = Field([], alias="classifier.output_labels")

    @property
    def token_types(self) -> int:
        """A single one may be stored as a vector."""
        return torch.Size(self.shapes.get("token_types.weight", (1,))[:-1]).numel()

    @property
    def labels(self) -> int:
        shape = self.shapes.get(f"{CLASSIFIER}.weight")
        return torch.Size(shape[:-1]).numel() if shape else 0

    def obstacle(self) -> str | None:
        has_pooler = f"{POOLER}.weight" in self.shapes
        if has_pooler == bool(self.labels):
            return None
        return (
            "has only one of the two layers that score a text, since llama.cpp's converter drops "
            "BERT's pooler"
        )


def _shared_config(s: EncoderSettings) -> Config:
    return {
        "dtype": "float16",
        "type_vocab_size": s.token_types,
        "is_decoder": s.is_causal,
        "pad_token_id": 0,  # Nothing is padded, but the config needs a number.
        "tie_word_embeddings": False,
    }


def _head(s: EncoderSettings, stem: str) -> Config:
    """`stem` is how the names of the family's classes begin."""
    if not s.labels:
        return {"architectures": [f"{stem}Model"]}
    is_named = len(s.label_names) == s.labels
    names = s.label_names if is_named else [f"LABEL_{index}" for index in range(s.labels)]
    labels = {"id2label": dict(enumerate(names))}
    return labels | {"architectures": [f"{stem}ForSequenceClassification"]}


def _bert(s: EncoderSettings, common: Config) -> Config:
    own = {"hidden_act": s.activation, "rope_parameters": None}
    return _shared_config(s) | own | _head(s, "Bert")


def _nomic(s: EncoderSettings, common: Config) -> Config:
    """vLLM reads the names of Nomic's own code."""
    return _shared_config(s) | {
        **{"n_embd": s.hidden, "n_inner": s.inner, "n_layer": s.layers},
        **{"activation_function": "swiglu", "layer_norm_epsilon": s.epsilon},
        **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
        **{"rotary_emb_scale_base": None, "rotary_emb_interleaved": False},
        "architectures": ["NomicBertModel"],
    }


def _nomic_shapes(config: Config) -> Shapes:
    """As Nomic's own code names them."""
    hidden, inner = config["n_embd"], config["n_inner"]
    matrices = {
        "embeddings.word_embeddings": (config["vocab_size"], hidden),
        "embeddings.token_type_embeddings": (config["type_vocab_size"], hidden),
    }
    norms = ["emb_ln"]
    for index in range(config["n_layer"]):
        layer = f"encoder.layers.{index}"
        norms += [f"{layer}.norm1", f"{layer}.norm2"]
        matrices |= {
            f"{layer}.attn.Wqkv": (3 * hidden, hidden),
            f"{layer}.attn.out_proj": (hidden, hidden),
            f"{layer}.mlp.fc11": (inner, hidden),
            f"{layer}.mlp.fc12": (inner, hidden),
            f"{layer}.mlp.fc2": (hidden, inner),
        }
    vectors: Shapes = {f"{norm}.{end}": (hidden,) for norm in norms for end in ("weight", "bias")}
    return {f"{name}.weight": shape for name, shape in matrices.items()} | vectors


class ModernSettings(EncoderSettings):
    activation: Literal["gelu", "silu"] = Field("gelu", alias="hidden_activation")  # type: ignore[assignment]
    full_every: Size = Field(3, alias="attention.sliding_window_pattern")  # From the first layer.
    head_pooling: Literal[0, 1, 2] = Field(0, alias="classifier.pooling_type")
    head_activation: str = Field("gelu", alias="classifier.activation")

    def obstacle(self) -> str | None:
        is_gelu, is_stated = self.head_activation == "gelu", self.head_pooling != 0
        if self.labels and not is_stated:
            return "does not say whether its scores come from the first token or from the mean"
        return "has a head whose activation vLLM lacks" if self.labels and not is_gelu else None


def _modern(s: ModernSettings, common: Config) -> Config:
    slides = [s.window and layer % s.full_every for layer in range(s.layers)]
    return (
        _shared_config(s)
        | _head(s, "ModernBert")
        | {
            "classifier_pooling": "mean" if s.head_pooling == 1 else "cls",
            "classifier_bias": f"{POOLER}.bias" in s.shapes,
            "hidden_activation": s.activation,
            "norm_bias": s.has("ffn_norm", ending="bias"),
            "local_attention": s.window or s.context,
            "layer_types": [f"{'sliding' if each else 'full'}_attention" for each in slides],
            "rope_parameters": {
                "full_attention": common["rope_parameters"],
                "sliding_attention": common["rope_parameters"] | {"rope_theta": s.window_rope_base},
            },
        }
    )


HEAD_PARTS = {"pooler.dense": (POOLER,), "classifier": (CLASSIFIER,)}
BERT = Family("bert", _bert, settings=EncoderSettings, parts=HEAD_PARTS, is_encoder=True)
NOMIC = BERT._replace(model_type="nomic_bert", config=_nomic, shapes=_nomic_shapes)
MODERN = Family(
    "modernbert",
    _modern,
    settings=ModernSettings,
    parts=HEAD_PARTS | {"head.dense": (POOLER,), "head.norm": (f"{POOLER}.norm",)},
    spare=lambda s: (f"{POOLER}.",),  # What is left of the head that filled in masked words.
    is_encoder=True,
)
