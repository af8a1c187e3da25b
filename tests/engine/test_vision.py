"""Vision-language checkpoints: text inside the step plan, and images through vLLM's encoder."""

import pytest

from tests.support import engine
from tests.support.adapters import write_adapter
from tests.support.engine import MODES, as_tensor, in_fork, runner_of
from tests.support.loading import assert_loads
from tests.support.vision_models import FAMILIES, write_vision_model


def prompt_logprobs(folder, prompts, **options):
    from vllm import SamplingParams

    limits = {"image": 1, "video": 0}
    llm = engine.start(folder, skip_tokenizer_init=False, limit_mm_per_prompt=limits, **options)
    settings, results = SamplingParams(max_tokens=2, prompt_logprobs=-1, detokenize=False), []
    for prompt in prompts:
        (output,) = llm.generate(prompt, settings, use_tqdm=False)
        results.append((output.prompt_token_ids, as_tensor(output.prompt_logprobs[1:]).numpy()))
    runner = runner_of(llm)
    towers = (layer for name, layer in runner.model.named_modules() if "vis" in name)
    assert not any(hasattr(layer, "cpu_linear") for layer in towers)  # That is PyTorch's product.
    return results, runner.planned.plan.host_calls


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
