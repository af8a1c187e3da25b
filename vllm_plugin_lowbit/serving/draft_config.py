"""Finds a draft model and checks it against the served one, before either is loaded."""

from vllm.config import ModelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.options import Options
from vllm_plugin_lowbit.serving.ownership import is_our_platform

# Models of one family differ in a few special tokens, and in how they pad their vocabularies.
MOST_DIFFERENT = 0.01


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
