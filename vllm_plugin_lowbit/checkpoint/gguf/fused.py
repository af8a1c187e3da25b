"""Matrices that llama.cpp's converter may store as one, because they read the same input."""

from collections.abc import Mapping

from vllm_plugin_lowbit.checkpoint.gguf.container import StoredTensor

FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def split_fused(
    tensors: dict[str, StoredTensor], prefix: str, shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Puts views of the parts that `shapes` lists in place of a whole that fits them."""
    for whole, parts in FUSED.items():
        if whole in shapes or not shapes.keys() >= set(parts):
            continue
        rows = [shapes[part][-2] for part in parts]
        for ending, dimension in ((".weight", -2), (".bias", -1)):
            fused = tensors.get(prefix + whole + ending)
            names = [prefix + part + ending for part in parts]
            if not fused or len(fused.shape) < -dimension or tensors.keys() & names:
                continue
            if fused.shape[dimension] != sum(rows):
                continue
            del tensors[prefix + whole + ending]
            unit = fused.data.shape[dimension] // sum(rows)  # A bias is counted in bytes.
            pieces = fused.data.split([count * unit for count in rows], dimension)
            for name, count, data in zip(names, rows, pieces, strict=True):
                shape = list(fused.shape)
                shape[dimension] = count
                tensors[name] = fused._replace(data=data, shape=tuple(shape))
