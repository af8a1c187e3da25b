"""Where a CPU's drafts come from: vLLM's flags for that, and a draft model or layers."""

import string
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field
from vllm.config import ModelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.serving.config import lowbit_config
from vllm_plugin_lowbit.serving.cpu.speculation import LIMIT_KEY, MOST_DRAFTS
from vllm_plugin_lowbit.serving.cpu.speculation.limit import most_drafts, obstacle_to_speculation
from vllm_plugin_lowbit.serving.ownership import is_our_platform
from vllm_plugin_lowbit.serving.setup.draft_layers import (
    if_they_fit,
    layers_with_model,
    named_layers,
)

# Models of one family differ in a few special tokens, and in how they pad their vocabularies.
MOST_DIFFERENT = 0.01
LAYERS_KEY = "lowbit_draft_layers"  # In `additional_config`. True requires them, false bars them.
Mtp = Annotated[str, Field(pattern=r"^(\w+_)?mtp$")]  # vLLM has a name for each family too.


class SpeculativeConfigOnACpu(BaseModel):
    model_config = ConfigDict(extra="forbid")

    method: Literal["ngram", "ngram_gpu", "suffix", "draft_model"] | Mtp | None = None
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
    is_mtp = (asked.method or "").endswith("mtp")
    if asked.method and not is_mtp and bool(draft) != (asked.method == "draft_model"):
        raise ValueError("--speculative-config needs a model for draft_model, and none for lookup.")
    extra = dict(arguments.additional_config) | {LIMIT_KEY: asked.num_speculative_tokens}
    if asked.method or asked.model:
        extra[LAYERS_KEY] = is_mtp
    if draft and isinstance(options := extra.get(NAME, {}), dict):
        if options.get("draft", draft) != draft:
            raise ValueError("--speculative-config and the option 'draft' name different models.")
        extra[NAME] = options | {"draft": draft}
    arguments.additional_config = extra


def choose_drafts(arguments: EngineArgs, config: VllmConfig, free: int) -> None:
    """Completes lowbit's config. `free` is the memory that the model leaves."""
    lowbit, extra = lowbit_config(config), config.additional_config
    name = lowbit.options.draft
    wants_layers = extra.get(LAYERS_KEY) if isinstance(extra, dict) else None
    lowbit.needs_drafts = bool(name or wants_layers)
    if wants_layers and name == arguments.model:  # vLLM's way to name a model's own layers.
        name = None
    if name and not is_our_platform():
        raise ValueError("lowbit's option 'draft' is for a CPU. Use vLLM's --speculative-config.")
    if lowbit.needs_drafts and lowbit.options.speculation == "off":
        raise ValueError("lowbit has a draft model, but its option 'speculation' is 'off'.")
    layers = named_layers(name, arguments) if name else None
    if name and not layers:
        if wants_layers:
            raise ValueError(f"--speculative-config asks for MTP, but {name} is a whole model.")
        lowbit.draft = _draft_config(arguments, config.model_config, name)
    elif not name and wants_layers is not False and _may_speculate(config):
        layers = layers_with_model(config, arguments)
        if wants_layers and not layers:
            raise ValueError("--speculative-config asks for MTP, but the model has no such layer.")
    if layers and _may_speculate(config):
        lowbit.draft_layers = if_they_fit(layers, config, free)
    if lowbit.draft or lowbit.draft_layers:
        lowbit.usual_tokens = _usual_tokens(config.model_config)


def _may_speculate(config: VllmConfig) -> bool:
    """As far as is known before there is a plan. Made-up weights come without layers."""
    has_plan = not config.model_config.enforce_eager
    has_plan &= config.parallel_config.data_parallel_size == 1
    has_obstacle = obstacle_to_speculation(config, () if has_plan else None)
    is_dummy = config.load_config.load_format == "dummy"
    return bool(most_drafts(config)) and not (has_obstacle or is_dummy)


def _usual_tokens(model: ModelConfig) -> list[int]:
    """Markers come last in most vocabularies, and single letters in SentencePiece's."""
    if not (tokenizer := cached_tokenizer_from_config(model)):
        return []
    letters = (tokenizer.encode(letter, add_special_tokens=False) for letter in string.printable)
    return [*tokenizer.get_added_vocab().values(), *(token for ids in letters for token in ids)]


def _draft_config(arguments: EngineArgs, served: ModelConfig, name: str) -> VllmConfig:
    config = EngineArgs(
        name,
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
        additional_config={NAME: {"head": "int8"}, LAYERS_KEY: False},
    ).create_engine_config()
    if config.model_config.runner_type != "generate":
        raise ValueError(f"The draft model {name} generates no text.")
    if problem := _mismatch(served, config.model_config):
        raise ValueError(
            f"The draft model {name} has another vocabulary than "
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
