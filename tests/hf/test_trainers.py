"""transformers' Trainer and TRL's SFTTrainer on a model whose head is packed too."""

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer, Trainer, TrainingArguments

from tests.support.adapters import with_adapter
from tests.support.chat_model import MODEL
from tests.support.gguf_files import write_gguf
from vllm_plugin_lowbit import hf


@pytest.mark.parametrize("library", ["transformers", "trl"])
def test_the_loss_falls_and_training_resumes(tmp_path, library):
    from trl import SFTConfig, SFTTrainer

    file, tokens = tmp_path / "m.gguf", torch.randint(3, 200, (4, 12)).tolist()
    write_gguf(file, "llama", tie_word_embeddings=True)
    data = Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    kind, arguments = (SFTTrainer, SFTConfig) if library == "trl" else (Trainer, TrainingArguments)
    settings = {"max_steps": 12, "save_steps": 8, "learning_rate": 1e-2, "logging_steps": 1}
    settings |= {"use_cpu": True, "report_to": [], "gradient_checkpointing": True}

    def losses(**options):
        trainer = kind(
            with_adapter(hf.load_model(file), init_lora_weights=True, task_type="CAUSAL_LM"),
            arguments(str(tmp_path / "out"), **settings),
            train_dataset=data,
            eval_dataset=data,
            processing_class=AutoTokenizer.from_pretrained(MODEL),
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train(**options)
        return before, trainer.evaluate()["eval_loss"]

    before, after = losses()
    assert after < 0.7 * before
    resumed = losses(resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-8"))[1]
    assert resumed == pytest.approx(after, rel=0.05)
