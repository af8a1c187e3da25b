"""`lowbit tune`: a LoRA adapter from a file of chats, through transformers' Trainer."""

import hashlib
import random
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.pytorch_utils import Conv1D

from vllm_plugin_lowbit import hf
from vllm_plugin_lowbit.checkpoint.opening import open_checkpoint
from vllm_plugin_lowbit.checkpoint.staging import writing
from vllm_plugin_lowbit.formats import advice_on_serving
from vllm_plugin_lowbit.formats.rounding import is_ordinary
from vllm_plugin_lowbit.hf.chats import Example, shown
from vllm_plugin_lowbit.hf.loading import build_model
from vllm_plugin_lowbit.kernels.backends import free_bytes
from vllm_plugin_lowbit.options import Options, Weights, rounding_text
from vllm_plugin_lowbit.tools import logger
from vllm_plugin_lowbit.tools.tuning_folder import TuningFolder, claimed
from vllm_plugin_lowbit.tools.tuning_steps import BetweenSteps
from vllm_plugin_lowbit.weight import ceil_div

try:
    import peft
except ImportError as error:
    raise ImportError('Training needs PEFT. Install it with: pip install "peft>=0.22"') from error

USUAL_EPOCHS, FEWEST_STEPS, MOST_HELD_OUT = 3, 100, 200
# No gradient reaches an indexer, and llama.cpp would ignore an adapter on this matrix of Gemma 4.
NOT_ADAPTED = re.compile(r"\.indexer\.|per_layer_model_projection")


def tune(out: Path, force: bool, **flags: Any) -> bool:
    """Returns whether it came to the end. If not, the same call goes on from where it stopped."""
    with claimed(out, force) as folder:
        return _train(folder, **flags)


def _train(
    folder: TuningFolder,
    model: str,
    chats: Path,
    weights: Weights | None,
    epochs: int | None,
    rank: int,
    learning_rate: float,
    batch: int,
    held_out: float,
    save_seconds: float,
    callbacks: Sequence[TrainerCallback] = (),
) -> bool:
    warnings.filterwarnings("ignore", "Could not find a config file")  # PEFT looks inside a GGUF.
    chats.open("rb").close()  # Before a model is downloaded.
    checkpoint = open_checkpoint(model)
    contents = checkpoint.read()
    if weights not in (None, "keep") and not contents.format.stores_floats:
        logger.warning(f"{model} is quantized already or is a GGUF, so --weights changes nothing.")
    weights = weights or Options().weights
    longest = getattr(contents.config.get_text_config(), "max_position_embeddings", None)
    tokenizer = checkpoint.tokenizer()
    with warnings.catch_warnings(record=True) as remarks:
        warnings.simplefilter("always", UserWarning)
        examples = hf.read_chats(chats, tokenizer, longest)
    for remark in remarks:
        logger.warning(str(remark.message))
    logger.info(
        f"The first example, of which «this» is learned: {shown(examples[0][0], tokenizer)}"
    )
    learned, unseen = _split(examples, held_out)
    epochs = epochs or max(USUAL_EPOCHS, ceil_div(FEWEST_STEPS, ceil_div(len(learned), batch)))
    latest = folder.resume(
        {
            "MODEL": [[str(file.resolve()), file.stat().st_size] for file in checkpoint.files()],
            "--held-out": held_out,
            "CHATS": _digest(learned),
            "--weights": weights,
            "--batch": batch,
            "--epochs": epochs,
            "--rank": rank,
            "--learning-rate": learning_rate,
        }
    )
    logger.info(
        f"Training on {len(learned):,} examples for {epochs} epochs, with {len(unseen):,} held out."
    )
    if contents.format.stores_floats:
        advice = advice_on_serving(contents.format, weights) or "The engine does the same."
        logger.info(f"The model's weights are {rounding_text(weights)}. {advice}")
    if held_out and not unseen:
        logger.info("There are too few chats for a held-out loss.")

    base = build_model(model, contents, weights=weights, packs_floats=True)
    arguments = TrainingArguments(
        str(folder.checkpoints),
        num_train_epochs=epochs,
        learning_rate=learning_rate,
        # One example at a time needs no padding, and the least memory.
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=batch,
        activation_checkpointing=_is_memory_short(base, learned),
        use_cpu=base.device.type == "cpu",
        prediction_loss_only=True,
        remove_unused_columns=False,
        save_strategy="no",
        save_total_limit=2,
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to=[],
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # Packed layers stay on their own device.
    between_steps = BetweenSteps(folder, save_seconds, evaluates=bool(unseen))
    trainer = Trainer(
        _with_adapter(base, rank),
        arguments,
        _only,
        learned,
        unseen,
        callbacks=[between_steps, *callbacks],
    )
    trainer.remove_callback(PrinterCallback)
    if latest:
        logger.info(f"Resuming from step {latest.name.rpartition('-')[2]}.")
    elif unseen:
        trainer.evaluate()
    with between_steps.saving_on_signals(), writing(folder.checkpoints):
        trainer.train(resume_from_checkpoint=str(latest) if latest else None)
    if trainer.state.global_step < trainer.state.max_steps:
        logger.warning(
            f"Stopped after step {trainer.state.global_step}. The same command goes on from there."
        )
        return False
    folder.finish(trainer.model.save_pretrained)  # type: ignore[union-attr, arg-type]
    return True


def _split(chats: list[list[Example]], share: float) -> tuple[list[Example], list[Example]]:
    """The examples to learn, and those to hold out. Copies of a chat stay on one side."""
    digests = list(map(_digest, chats))
    distinct = list(dict.fromkeys(digests))
    held = set(random.Random(0).sample(distinct, min(int(share * len(distinct)), MOST_HELD_OUT)))
    learned: list[Example] = []
    unseen: list[Example] = []
    for digest, examples in zip(digests, chats, strict=True):
        (unseen if digest in held else learned).extend(examples)
    return learned, unseen


def _digest(examples: list[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        for tokens in example.values():
            digest.update(tokens.numpy().data)
    return digest.hexdigest()


def _only(batch: list[Example]) -> dict[str, Any]:
    return {**batch[0], "use_cache": False}


def _with_adapter(model: Any, rank: int) -> Any:
    layers = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and is_ordinary(name)
        if layer is not model.get_output_embeddings() and not NOT_ADAPTED.search(name)
    ]
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules=layers, task_type="CAUSAL_LM"
    )
    set_seed(0)
    return peft.get_peft_model(model, hf.register_fast_lora(config))


def _is_memory_short(model: Any, examples: list[Example]) -> bool:
    """If so, each layer runs a second time instead of keeping its activations."""
    config = model.config.get_text_config()
    tokens = max(example["labels"].numel() for example in examples)
    kept = tokens * config.num_hidden_layers * 24 * config.hidden_size * model.dtype.itemsize
    return model.supports_gradient_checkpointing and 2 * kept > free_bytes(model.device)
