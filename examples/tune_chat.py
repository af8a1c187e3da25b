"""Trains a LoRA adapter on a quantized chat model.

    python examples/tune_chat.py MODEL examples/chats.jsonl adapter
    vllm serve MODEL --quantization lowbit --enable-lora --lora-modules mine=adapter

Each line of the file is {"messages": [{"role": ..., "content": ...}, ...]}. The model learns to
give each chat's last message, which is the assistant's.
"""

import argparse
import json
import random
from pathlib import Path

import jinja2
import peft
import torch
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from vllm_plugin_lowbit import hf

NOT_LEARNED = -100


def encode(line: bytes, tokenizer: PreTrainedTokenizerBase) -> dict[str, torch.Tensor]:
    match json.loads(line):
        case {"messages": [*earlier, {"role": "assistant"} as answer]} if earlier:
            if not all(isinstance(each["content"], str) for each in (*earlier, answer)):
                raise ValueError("each message's content must be text")
        case _:
            raise ValueError('it needs "messages" that end with a reply from the "assistant"')
    prompt = tokenizer.apply_chat_template(earlier, add_generation_prompt=True)["input_ids"]
    tokens = torch.tensor([tokenizer.apply_chat_template([*earlier, answer])["input_ids"]])
    labels = tokens.clone()
    # Some templates end a prompt with more than comes before a finished reply.
    for place, (asked, given) in enumerate(zip(prompt, tokens[0].tolist(), strict=False)):
        if asked != given:
            break
        labels[0, place] = NOT_LEARNED
    return {"input_ids": tokens, "labels": labels}


def read_chats(file: Path, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, torch.Tensor]]:
    chats = []
    for number, line in enumerate(file.read_bytes().splitlines(), 1):
        try:
            chats += [encode(line, tokenizer)] if line.strip() else []
        except (KeyError, TypeError, ValueError, jinja2.TemplateError) as error:
            raise SystemExit(
                f"Line {number} of {file} is not a chat in UTF-8 JSON: {error}"
            ) from None
    if not chats:
        raise SystemExit(f"{file} has no chats.")
    return chats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, a name on the hub, or a GGUF file")
    parser.add_argument("chats", type=Path)
    parser.add_argument("adapter", type=Path, help="the folder to make")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    arguments = parser.parse_args()
    if not arguments.chats.is_file():
        parser.error(f"{arguments.chats} is not a file")
    if arguments.adapter.exists():
        parser.error(f"{arguments.adapter} exists already")
    if min(arguments.epochs, arguments.rank, arguments.learning_rate) <= 0:
        parser.error("--epochs, --rank and --learning-rate must be positive")
    tokenizer = hf.load_tokenizer(arguments.model)
    if not tokenizer.chat_template:
        parser.error(f"{arguments.model} has no chat template")
    chats = read_chats(arguments.chats, tokenizer)

    torch.manual_seed(0)
    rank, shuffler = arguments.rank, random.Random(0)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    model = peft.get_peft_model(hf.load_model(arguments.model), hf.register_fast_lora(config))
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, arguments.learning_rate, fused=True)
    steps = [chat for _ in range(arguments.epochs) for chat in shuffler.sample(chats, len(chats))]
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, len(steps))
    for chat in (progress := tqdm(steps, "Training", unit=" chats")):
        loss = model(**{key: value.to(model.device) for key, value in chat.items()}).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}")
    model.save_pretrained(arguments.adapter)


if __name__ == "__main__":
    main()
