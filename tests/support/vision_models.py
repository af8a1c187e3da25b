"""Tiny vision-language checkpoints, with a tokenizer of single bytes and a real image processor."""

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import engine
from tests.support.families import GEMMA_4_EXPERTS, GEMMA_4_SHARING, LINEAR_ATTENTION
from tests.support.models import randomize, sized
from tests.support.references import CHECKPOINTS

SIZES = {"vocab_size": 300, "max_position_embeddings": 4096}
TOWERS_ARCHIVE = CHECKPOINTS / "gguf-towers.tar.xz"  # Its references are for this prompt and image.
PROMPT = "See <|vision_start|><|image_pad|><|vision_end|> What is it?"
IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(96, 128, 3), dtype="u1"))
QWEN_MARKERS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
GEMMA_MARKERS = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "video_token": "<|video|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}
GEMMA_3_MARKERS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}


def byte_tokenizer(markers):
    words = ["<pad>", "<bos>", "<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    named = {f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos")}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens=markers, **named
    )


def ids_of(tokenizer, markers):
    return {f"{name}_id": tokenizer.convert_tokens_to_ids(text) for name, text in markers.items()}


def qwen(family="qwen3_5", text=LINEAR_ATTENTION, **more_of_tower):
    tokenizer, size = byte_tokenizer(QWEN_MARKERS), {"shortest_edge": 1024, "longest_edge": 16384}
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16, size=size),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(size=size),
    )
    tower = {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=sized(**text | SIZES),
        vision_config=tower
        | more_of_tower
        | {"out_hidden_size": 128, "num_position_embeddings": 64},
        **ids_of(tokenizer, QWEN_MARKERS),
    )
    return config, processor, "<|vision_start|><|image_pad|><|vision_end|>"


def gemma(text_settings):
    tokenizer = byte_tokenizer(GEMMA_MARKERS)
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=70),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
    )
    tower = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 80, "head_dim": 32}
    config = transformers.Gemma4Config(
        text_config=sized(**text_settings | SIZES | {"vocab_size_per_layer_input": 300}),
        vision_config=tower
        | {"num_attention_heads": 2, "num_key_value_heads": 2, "default_output_length": 70},
        vision_soft_tokens_per_image=70,
        **ids_of(tokenizer, GEMMA_MARKERS),
    )
    return config, processor, "<|image|>"


FAMILIES = {
    "qwen3.5": qwen,
    "gemma4, per-layer embeddings": lambda: gemma(GEMMA_4_SHARING),
    "gemma4, an image sees itself": lambda: gemma(
        GEMMA_4_EXPERTS | {"use_bidirectional_attention": "vision", "sliding_window": 40}
    ),
}


def write_vision_model(folder, family):
    """Returns two prompts, one with an image, each with transformers' tokens and logits.

    `family` is a name in `FAMILIES`, or a function like those.
    """
    config, processor, placeholder = FAMILIES.get(family, family)()
    loader = transformers.AutoModelForImageTextToText
    randomize(loader.from_config(config)).half().save_pretrained(folder)
    processor.save_pretrained(folder)
    model = loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    cases = []
    for text, media in (("No picture this time.", None), (f"See {placeholder} What is it?", IMAGE)):
        inputs = processor(text=text, images=media, return_tensors="pt")
        with torch.no_grad():
            logits = model(**inputs).logits[0]
        prompt = {"prompt": text} | ({"multi_modal_data": {"image": media}} if media else {})
        cases.append((prompt, {"input_ids": inputs["input_ids"][0], "logits": logits}))
    return cases


def prompt_logprobs(model, prompts, **options):
    """Each prompt's tokens and logprobs, and what the plans leave to PyTorch."""
    from vllm import SamplingParams

    limits = {"image": 1, "video": 0}
    llm = engine.start(model, skip_tokenizer_init=False, limit_mm_per_prompt=limits, **options)
    runner = engine.runner_of(llm)
    runner.planned.eager = None  # No step may do without the plan.
    settings, results = SamplingParams(max_tokens=2, prompt_logprobs=-1, detokenize=False), []
    for prompt in prompts:
        (output,) = llm.generate(prompt, settings, use_tqdm=False)
        logprobs = engine.as_tensor(output.prompt_logprobs[1:]).numpy()
        results.append((output.prompt_token_ids, logprobs))
    towers = [layer for name, layer in runner.model.named_modules() if "vis" in name]
    assert not any(hasattr(layer, "cpu_linear") for layer in towers)  # That is PyTorch's product.
    blocks = [layer.forward.part for layer in towers if hasattr(layer.forward, "part")]
    assert blocks
    return results, [call for each in (runner.planned, *blocks) for call in each.plan.host_calls]
