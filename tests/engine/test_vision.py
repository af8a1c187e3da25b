"""Vision-language checkpoints, whose towers and language models both run as plans."""

import pytest
import torch
import transformers

from tests.support import engine
from tests.support.adapters import write_adapter
from tests.support.drawings import SMOL_VLM, asked_about, drawing
from tests.support.engine import MODES, as_tensor, in_fork
from tests.support.loading import assert_loads
from tests.support.vision_models import FAMILIES, prompt_logprobs, write_vision_model


@pytest.mark.each_vllm
@pytest.mark.parametrize(
    ("family", "mode"), [*((name, "exact") for name in FAMILIES), ("qwen3.5", "default")]
)
def test_text_and_an_image(tmp_path, family, mode):
    cases, options = write_vision_model(tmp_path, family), MODES[mode][0]
    if mode == "exact":
        options = options | {"lowbit": options["lowbit"] | {"weights": "keep"}}
    results, host_calls = in_fork(prompt_logprobs, tmp_path, [p for p, _ in cases], **options)
    assert host_calls == []
    for (tokens, logprobs), (_, reference) in zip(results, cases, strict=True):
        assert tokens == reference["input_ids"].tolist()
        for start in (0, -12):  # Mostly the image, and then the text after it.
            ours, theirs = logprobs[start:], reference["logits"][:-1][start:]
            engine.assert_close(ours, theirs, mode)
    assert_loads(tmp_path, cases[0][1])


def logprobs_with_adapter(folder, tokens):
    from vllm.lora.request import LoRARequest

    options = {"enable_lora": True, "language_model_only": True, "skip_tokenizer_init": False}
    llm = engine.start(folder, **options, dtype="float32", lowbit={"weights": "keep"})
    adapter = LoRARequest("adapter", 1, str(folder / "adapter"))
    (output,) = engine.generate(llm, [[*tokens, 0]], adapter, max_tokens=1, prompt_logprobs=-1)
    return as_tensor(output.prompt_logprobs[1:]).numpy()


@pytest.mark.parametrize("family", list(FAMILIES)[:2])
def test_an_adapter_on_all_linear_layers_serves_without_the_tower(tmp_path, family):
    reference = write_vision_model(tmp_path, family)[0][1]
    adapted = write_adapter(tmp_path, tmp_path / "adapter", reference["input_ids"])
    served = in_fork(logprobs_with_adapter, tmp_path, reference["input_ids"].tolist())
    engine.assert_close(served, adapted)
    assert engine.error(reference["logits"], adapted) > 0.02


def answer_about(prompt, image, settings):
    from vllm import SamplingParams

    llm = engine.start(SMOL_VLM, skip_tokenizer_init=False, mm_processor_kwargs=settings)
    request = {"prompt": prompt, "multi_modal_data": {"image": image}}
    (output,) = llm.generate(request, SamplingParams(temperature=0), use_tqdm=False)
    return output.outputs[0].text


@pytest.mark.slow
def test_a_trained_model_answers_about_a_drawing_as_in_transformers():
    processor = transformers.AutoProcessor.from_pretrained(SMOL_VLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    prompt, one_tile = asked_about(processor), {"do_image_splitting": False}
    inputs = processor(text=prompt, images=drawing(1), return_tensors="pt", **one_tile)
    tokens = model.generate(**inputs, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :]
    expected = processor.decode(tokens, skip_special_tokens=True)
    assert "blue" in expected.lower()
    assert in_fork(answer_about, prompt, drawing(1), one_tile) == expected
