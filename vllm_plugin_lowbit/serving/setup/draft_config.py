"""Where a CPU's drafts come from: vLLM's flags for that, and a draft model that must fit."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field
from vllm.config import ModelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.options import Options
from vllm_plugin_lowbit.serving.cpu.speculation import LIMIT_KEY, MOST_DRAFTS
from vllm_plugin_lowbit.serving.ownership import is_our_platform

# Models of one family differ in a few special tokens, and in how they pad their vocabularies.
MOST_DIFFERENT = 0.01


class SpeculativeConfigOnACpu(BaseModel):
    model_config = ConfigDict(extra="forbid")

    method: Literal["ngram", "ngram_gpu", "suffix", "draft_model"] | None = None
    model: str | None = None
    num_speculative_tokens: int = Field(default=MOST_DRAFTS, gt=0)
    # Lookup learns which lengths of match to trust, and a draft model is never split.
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    draft_tensor_parallel_size: int | None = None


def take_speculative_flags(arguments: EngineArgs) -> None:
    """For our CPU platform. They become options of ours, since vLLM would refuse them."""
    config = arguments.speculative_config or {}
    given = {key.replace("-", "_"): value for key, value in config.items()}
    flags = {
        "method": arguments.spec_method,
        "model": arguments.spec_model,
        "num_speculative_tokens": arguments.spec_tokens,
    }
    given |= {key: value for key, value in flags.items() if value is not None}
    arguments.speculative_config = None
    arguments.spec_method = arguments.spec_model = arguments.spec_tokens = None
    if not given:
        return
    asked = SpeculativeConfigOnACpu(**given)
    draft = None if asked.model in ("ngram", "[ngram]") else asked.model
    if asked.method and bool(draft) != (asked.method == "draft_model"):
        raise ValueError("--speculative-config takes a model with draft_model, and with no other.")
    extra = dict(arguments.additional_config) | {LIMIT_KEY: asked.num_speculative_tokens}
    if draft and isinstance(options := extra.get(NAME, {}), dict):
        if options.get("draft", draft) != draft:
            raise ValueError("--speculative-config and the option 'draft' name different models.")
        extra[NAME] = options | {"draft": draft}
    arguments.additional_config = extra


def draft_config(arguments: EngineArgs, served: ModelConfig, options: Options) -> VllmConfig | None:
    if options.draft is None:
        return None
    if not is_our_platform():
        raise ValueError("lowbit's option 'draft' is for a CPU. Use vLLM's --speculative-config.")
    if options.speculation == "off":
        raise ValueError("lowbit has a draft model, but its option 'speculation' is 'off'.")
    config = EngineArgs(
        options.draft,
        quantization=NAME,
        dtype="bfloat16",
        kv_cache_dtype="bfloat16",
        language_model_only=True,
        skip_tokenizer_init=arguments.skip_tokenizer_init,
        trust_remote_code=arguments.trust_remote_code,
        hf_token=arguments.hf_token,
        download_dir=arguments.download_dir,
        load_format="dummy" if arguments.load_format == "dummy" else "auto",
        use_tqdm_on_load=arguments.use_tqdm_on_load,
        seed=served.seed,
        # A draft changes no answer, so all of it is rounded.
        additional_config={NAME: {"head": "int8"}},
    ).create_engine_config()
    if config.model_config.runner_type != "generate":
        raise ValueError(f"The draft model {options.draft} generates no text.")
    if problem := _mismatch(served, config.model_config):
        raise ValueError(
            f"The draft model {options.draft} has another vocabulary than "
            f"{served.served_model_name}: {problem}. Choose a smaller model of the same family."
        )
    return config


def _mismatch(served: ModelConfig, draft: ModelConfig) -> str | None:
    size, draft_size = served.get_vocab_size(), draft.get_vocab_size()
    if abs(size - draft_size) > MOST_DIFFERENT * size:
        return f"it has {draft_size} tokens, not {size}"
    own, other = _vocabulary(served), _vocabulary(draft)
    moved = sorted((number, text) for text, number in own.items() if other.get(text) != number)
    if len(moved) > MOST_DIFFERENT * size:
        return f"{len(moved)} tokens differ, and the first is {moved[0][1]!r}, number {moved[0][0]}"
    return None


def _vocabulary(model: ModelConfig) -> dict[str, int]:
    tokenizer = cached_tokenizer_from_config(model)
    return tokenizer.get_vocab() if tokenizer else {}
