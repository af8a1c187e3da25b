"""Tiny text encoders, what transformers makes of them, and their GGUF files."""

import json
import random
import tempfile

import gguf
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import engine
from tests.support.gguf_files import encode, save
from tests.support.models import edit_config, randomize, sized
from tests.support.vision_models import byte_tokenizer

PLAIN = {"num_key_value_heads": None, "head_dim": None}
ROBERTA = PLAIN | {"type_vocab_size": 1, "pad_token_id": 1, "max_position_embeddings": 258}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
ENCODERS = {
    "bert": PLAIN,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "modernbert": PLAIN | {"local_attention": 12, "cls_token_id": 1, "sep_token_id": 2},
    "mpnet": ROBERTA,
    "gemma3_text": WINDOWED | {"use_bidirectional_attention": True},
    "qwen3": {},
}
TEXTS = [random.Random(size).choices(range(3, 200), k=size) for size in (1, 7, 40, 16, 150, 33)]


def write_encoder(folder, family, format_=None, labels=0, **settings):
    """Returns the model in fp32, with the values that the checkpoint has."""
    given = sized(**ENCODERS[family] | settings) | ({"num_labels": labels} if labels else {})
    kind = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    config = transformers.AutoConfig.for_model(family, **given)
    randomize(kind.from_config(config)).half().save_pretrained(folder)
    file = folder / "model.safetensors"
    values, stored = {name: each.float() for name, each in load_file(file).items()}, {}
    for name, tensor in values.items():
        if format_ and tensor.dim() == 2 and (".layer" in f".{name}"):
            layer = name.removesuffix(".weight")
            values[name], parts = format_[1](layer, tensor)
            stored |= {f"{layer}.{suffix}": part.contiguous() for suffix, part in parts.items()}
        else:
            stored[name] = tensor.half()
    save_file(values, file)
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    file.unlink()
    save_file(stored, file)
    if format_:
        edit_config(folder, quantization_config=format_[0])
    return model


@torch.no_grad()
def embeddings_of(model, texts, pooling):
    states = [model(torch.tensor([text])).last_hidden_state[0] for text in texts]
    pool = {"MEAN": lambda x: x.mean(0), "CLS": lambda x: x[0], "LAST": lambda x: x[-1]}[pooling]
    return torch.nn.functional.normalize(torch.stack([pool(each) for each in states]))


@torch.no_grad()
def logits_of(model, texts):
    return torch.cat([model(torch.tensor([text])).logits for text in texts])


def pooled(model, texts, task="embed", pooling=None, **options):
    """The results together and then each alone, and whether a plan ran them."""
    from vllm import PoolingParams
    from vllm.config import PoolerConfig

    from vllm_plugin_lowbit.step_plan import Plan

    chosen = {"pooler_config": PoolerConfig(seq_pooling_type=pooling)} if pooling else {}
    with tempfile.TemporaryDirectory() as folder:
        byte_tokenizer({}).save_pretrained(folder)  # vLLM wants one even for token ids.
        own = {} if isinstance(texts[0], str) else {"tokenizer": folder}
        flags = {"skip_tokenizer_init": False, "enable_prefix_caching": False}
        llm = engine.start(model, **flags, **own, **chosen, **options)
    prompts = [text if isinstance(text, str) else {"prompt_token_ids": text} for text in texts]
    settings, plans, run = PoolingParams(use_activation=task == "embed"), [], Plan.run
    Plan.run = lambda plan, *given: (plans.append(plan.host_calls), run(plan, *given))[1]

    def results(batch):
        outputs = llm.encode(batch, settings, pooling_task=task, use_tqdm=False)
        return [output.outputs.data.float() for output in outputs]

    together = torch.stack(results(prompts))
    steps = list(plans)
    alone = torch.stack([results([prompt])[0] for prompt in prompts])
    if llm.llm_engine.vllm_config.parallel_config.world_size > 1:
        llm.llm_engine.engine_core.shutdown()
    return together.numpy(), alone.numpy(), steps


def context_of(model):
    from vllm.engine.arg_utils import EngineArgs

    arguments = EngineArgs(str(model), quantization="lowbit", skip_tokenizer_init=True)
    return arguments.create_engine_config().model_config.max_model_len


def assert_pools(model, texts, expected, limit, **options):
    """Each result is near its own, has the same bits alone, and all took one planned step."""
    together, alone, steps = engine.in_fork(pooled, model, texts, **options)
    errors = (torch.from_numpy(together) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < limit, errors
    assert (together == alone).all()
    return steps


def word_piece_keys(tokenizer):
    """As llama.cpp's converter writes them."""
    special = set(tokenizer.all_special_tokens)
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    marked = [p if p in special else p[2:] if p.startswith("##") else f"\u2581{p}" for p in pieces]
    types = [3 if piece in special else 1 for piece in pieces]
    return {"model": "bert", "tokens": marked, "token_type": types}


def unigram_keys(tokenizer):
    import base64

    described = json.loads(tokenizer.backend_tokenizer.to_str())
    steps = described["normalizer"].get("normalizers", [described["normalizer"]])
    (table,) = (step["precompiled_charsmap"] for step in steps if step["type"] == "Precompiled")
    pieces, scores = map(list, zip(*described["model"]["vocab"], strict=True))
    kinds = dict.fromkeys(tokenizer.all_special_tokens, 3) | {tokenizer.unk_token: 2}
    return {
        **{"model": "t5", "tokens": pieces, "scores": scores},
        **{"token_type": [kinds.get(piece, 1) for piece in pieces], "add_space_prefix": True},
        **{"precompiled_charsmap": base64.b64decode(table), "remove_extra_whitespaces": True},
    }


def save_encoder(path, model, keys, vocabulary=None, kind="F16", more=None):
    """Writes transformers' `model` as llama.cpp's converter does."""
    config = model.config
    architecture = {"nomic_bert": "nomic-bert", "gemma3_text": "gemma-embedding"}.get(
        config.model_type, "bert"
    )
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config.num_hidden_layers)
    skipped = config.pad_token_id + 1 if "roberta" in config.model_type else 0
    model.save_pretrained(path.parent / "source")
    tensors = {}
    for name, values in (
        load_file(path.parent / "source/model.safetensors") | (more or {})
    ).items():
        own = name.removeprefix("bert.").removeprefix("roberta.")
        own = own.replace(".gamma", ".weight").replace(".beta", ".bias")
        if own.startswith("pooler."):
            continue
        values = values.float()[skipped if "position_embeddings" in own else 0 :].squeeze()
        if architecture == "gemma-embedding" and not own.startswith("dense_"):
            own, values = f"model.{own}", values + own.endswith("norm.weight")
        own = own.replace("classifier.w", "classifier.out_proj.w")
        own = own.replace("classifier.b", "classifier.out_proj.b")
        stored = names.get_name(own, try_suffixes=(".weight", ".bias"))
        own_kind = kind if values.dim() == 2 and stored.startswith(("blk", "token_embd")) else "F32"
        tensors[stored] = (encode(torch.atleast_1d(values), own_kind)[0], own_kind)
    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings - skipped,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_epsilon": getattr(config, "layer_norm_eps", None),
        "attention.causal": False,
    }
    metadata = {f"{architecture}.{key}": value for key, value in (sizes | keys).items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in (vocabulary or {}).items()}
    save(path, architecture, metadata, tensors)
    return path
