"""Vision-language checkpoints: text inside the step plan, and images through vLLM's encoder."""

import pytest
import torch

from tests.hf.test_loading import assert_agrees as assert_loads
from tests.support import engine
from tests.support.engine import MODES, as_tensor, in_fork, runner_of
from tests.support.vision_models import FAMILIES, write_vision_model


def prompt_logprobs(folder, prompts, **options):
    from vllm import SamplingParams

    limits = {"image": 1, "video": 0}
    llm = engine.start(folder, skip_tokenizer_init=False, limit_mm_per_prompt=limits, **options)
    settings, results = SamplingParams(max_tokens=2, prompt_logprobs=-1, detokenize=False), []
    for prompt in prompts:
        (output,) = llm.generate(prompt, settings, use_tqdm=False)
        results.append((output.prompt_token_ids, as_tensor(output.prompt_logprobs[1:]).numpy()))
    return results, runner_of(llm).planned.plan.host_calls


@pytest.mark.parametrize(
    ("family", "mode"), [*((name, "exact") for name in FAMILIES), ("qwen3.5", "default")]
)
def test_text_and_an_image(tmp_path, family, mode):
    cases, (options, limit) = write_vision_model(tmp_path, family), MODES[mode]
    if mode == "exact":
        options = options | {"lowbit": options["lowbit"] | {"weights": "keep"}}
    results, host_calls = in_fork(prompt_logprobs, tmp_path, [p for p, _ in cases], **options)
    assert host_calls == []
    for (tokens, logprobs), (_, reference) in zip(results, cases, strict=True):
        assert tokens == reference["input_ids"].tolist()
        for start in (0, -12):  # Mostly the image, and then the text after it.
            ours, theirs = torch.from_numpy(logprobs)[start:], reference["logits"][:-1][start:]
            assert engine.error(ours, theirs) < limit
    assert_loads(tmp_path, cases[0][1])
