"""Trains a LoRA adapter in a loop of your own. `lowbit tune` does the same, and more.

python examples/tune_chat.py MODEL examples/chats.jsonl adapter
vllm serve MODEL --quantization lowbit --enable-lora --lora-modules mine=adapter
"""

import argparse
import random
import shutil
from pathlib import Path

import peft
import torch
from tqdm import tqdm

from vllm_plugin_lowbit import hf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, a name on the hub, or a GGUF file")
    parser.add_argument("chats", type=Path)
    parser.add_argument("adapter", type=Path, help="the folder to make")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    arguments = parser.parse_args()
    if arguments.adapter.exists():
        parser.error(f"{arguments.adapter} exists already")
    if min(arguments.epochs, arguments.rank, arguments.learning_rate) <= 0:
        parser.error("--epochs, --rank and --learning-rate must be positive")
    try:
        chats = hf.read_chats(arguments.chats, hf.load_tokenizer(arguments.model))
    except (OSError, ValueError) as error:
        parser.error(str(error))

    torch.manual_seed(0)
    rank, shuffler = arguments.rank, random.Random(0)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    base = hf.load_model(arguments.model, weights="int8")  # As the engine rounds it by default.
    model = peft.get_peft_model(base, hf.register_fast_lora(config))
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, arguments.learning_rate, fused=True)
    examples = [example for chat in chats for example in chat]
    steps = [
        each for _ in range(arguments.epochs) for each in shuffler.sample(examples, len(examples))
    ]
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, len(steps))
    for example in (progress := tqdm(steps, "Training", unit=" chats")):
        loss = model(**{key: value.to(model.device) for key, value in example.items()}).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}")
    model.save_pretrained(arguments.adapter)
    # safetensors makes its file private, and a server may run as another user.
    shutil.copymode(
        *(arguments.adapter / f"adapter_{end}" for end in ("config.json", "model.safetensors"))
    )


if __name__ == "__main__":
    main()
