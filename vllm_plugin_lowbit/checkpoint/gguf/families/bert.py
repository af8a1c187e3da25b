"""BERT and Nomic's BERT in GGUF. RoBERTa and XLM-R are stored as BERT, with positions from 0."""

from typing import Literal

import torch
from pydantic import Field

from vllm_plugin_lowbit.checkpoint.gguf import places
from vllm_plugin_lowbit.checkpoint.gguf.places import Biases, Config, Family, Place, Root
from vllm_plugin_lowbit.checkpoint.gguf.settings import Positive, Settings

POOLER, CLASSIFIER = "cls", "cls.output"


class EncoderSettings(Settings):
    epsilon: Positive = Field(alias="attention.layer_norm_epsilon")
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


def _rows(name: str, count: int) -> Place:
    def shape(s: Settings) -> tuple[int, ...]:
        return (count, s.hidden) if count > 1 else (s.hidden,)

    return Place(name, shape, restore=torch.atleast_2d)


def _embeddings(s: EncoderSettings, norm: str) -> dict[str, Place]:
    types = _rows("embeddings.token_type_embeddings", s.token_types)
    return {"token_types": types, "token_embd_norm": places.norm(norm)}


def _outside_layers(s: EncoderSettings) -> dict[str, Place]:
    parts = _embeddings(s, "embeddings.LayerNorm")
    parts["position_embd"] = _rows("embeddings.position_embeddings", s.context)
    if s.labels:
        parts = {part: each._replace(name=f"bert.{each.name}") for part, each in parts.items()}
        parts[POOLER] = _rows("bert.pooler.dense", s.hidden)
        parts[CLASSIFIER] = _rows("classifier", s.labels)
    return parts


def _square(name: str) -> Place:
    return Place(name, lambda s: (s.hidden, s.hidden))


def _wide(name: str) -> Place:
    return Place(name, lambda s: (s.inner, s.hidden))


BERT_LAYER = {
    "attn_q": _square("attention.self.query"),
    "attn_k": _square("attention.self.key"),
    "attn_v": _square("attention.self.value"),
    "attn_output": _square("attention.output.dense"),
    "attn_output_norm": places.norm("attention.output.LayerNorm"),
    "ffn_up": _wide("intermediate.dense"),
    "ffn_down": places.DOWN["ffn_down"]._replace(name="output.dense"),
    "layer_output_norm": places.norm("output.LayerNorm"),
}
NOMIC_LAYER = {
    "attn_qkv": Place("attn.Wqkv", lambda s: (3 * s.hidden, s.hidden)),
    "attn_output": _square("attn.out_proj"),
    "attn_output_norm": places.norm("norm1"),
    "ffn_up": _wide("mlp.fc11"),
    "ffn_gate": _wide("mlp.fc12"),
    "ffn_down": places.DOWN["ffn_down"]._replace(name="mlp.fc2"),
    "layer_output_norm": places.norm("norm2"),
}
NORMS = ("token_embd_norm", "attn_output_norm", "layer_output_norm")


def _shared_config(s: EncoderSettings) -> Config:
    return {
        "dtype": "float16",
        "layer_norm_eps": s.epsilon,
        "type_vocab_size": s.token_types,
        "is_decoder": s.is_causal,
        "pad_token_id": 0,  # Nothing is padded, but the config needs a number.
        "tie_word_embeddings": False,
    }


def _bert(s: EncoderSettings, common: Config) -> Config:
    config = _shared_config(s) | {"hidden_act": s.activation, "rope_parameters": None}
    if not s.labels:
        return config | {"architectures": ["BertModel"]}
    is_named = len(s.label_names) == s.labels
    names = s.label_names if is_named else [f"LABEL_{index}" for index in range(s.labels)]
    labels = {"id2label": dict(enumerate(names))}
    return config | labels | {"architectures": ["BertForSequenceClassification"]}


def _nomic(s: EncoderSettings, common: Config) -> Config:
    """vLLM reads the names of Nomic's own code."""
    return _shared_config(s) | {
        **{"n_embd": s.hidden, "n_inner": s.inner, "n_layer": s.layers},
        **{"activation_function": "swiglu", "layer_norm_epsilon": s.epsilon},
        **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
        **{"rotary_emb_scale_base": None, "rotary_emb_interleaved": False},
        "architectures": ["NomicBertModel"],
    }


def _root(prefix: str, layers: str) -> Root:
    return Root(f"{prefix}embeddings.word_embeddings", f"{prefix}encoder.{layers}.", "", None)


BERT = Family(
    "bert",
    BERT_LAYER,
    _bert,
    biases=(Biases(None, (*BERT_LAYER, *NORMS, POOLER, CLASSIFIER)),),
    outside_layers=_outside_layers,
    settings=EncoderSettings,
    root=lambda s: _root("bert." if s.labels else "", "layer"),
    is_encoder=True,
)
NOMIC = BERT._replace(
    model_type="nomic_bert",
    layer=NOMIC_LAYER,
    config=_nomic,
    biases=(Biases(None, NORMS),),
    outside_layers=lambda s: _embeddings(s, "emb_ln"),
    root=lambda s: _root("", "layers"),
)
