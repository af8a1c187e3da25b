"""A small DeepSeek-V3.2 in block FP8, beside the same model with dense attention.

python -m benchmarks.serving.sparse
"""

import contextlib
import tempfile
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table
from transformers import AutoConfig

from benchmarks.measure import machine
from benchmarks.serving.engine import Engine
from benchmarks.serving.workloads import Workload

ROUNDS = 5
# A quarter of the real model's widths and heads. The sizes within a head are the real ones.
INDEXER = {"index_topk": 512, "index_n_heads": 16, "index_head_dim": 128}
COMMON = {
    **{"hidden_size": 1792, "intermediate_size": 4608, "moe_intermediate_size": 512},
    **{"num_attention_heads": 32, "num_key_value_heads": 32, "q_lora_rank": 384},
    **{"num_hidden_layers": 3, "first_k_dense_replace": 1, "n_routed_experts": 64},
    **{"vocab_size": 32000, "max_position_embeddings": 16384, "dtype": "bfloat16"},
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
MODELS = {
    "sparse": ("deepseek_v32", {"architectures": ["DeepseekV32ForCausalLM"], **INDEXER}),
    "dense": ("deepseek_v3", {"architectures": ["DeepseekV3ForCausalLM"]}),
}


def main() -> None:
    table = Table("context", *MODELS, "ratio", title=f"Tokens a second; {machine()}")
    with contextlib.ExitStack() as stack:
        engines = []
        for family, settings in MODELS.values():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            AutoConfig.for_model(family, **COMMON, **settings).save_pretrained(folder)
            engine = Engine(folder, load_format="dummy", skip_tokenizer_init=True)
            engines.append(stack.enter_context(contextlib.closing(engine)))
        for multiple in (1, 4, 16):
            workload = Workload("decode", multiple * INDEXER["index_topk"], steps=32)
            rounds = [[engine.measure(workload) for engine in engines] for _ in range(ROUNDS)]
            rates = (f"{median(each):.1f}" for each in zip(*rounds, strict=True))
            ratio = median(sparse / dense for sparse, dense in rounds)
            table.add_row(f"{workload.prompt:,}", *rates, f"{ratio:.2f}x")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
