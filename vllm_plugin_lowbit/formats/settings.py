"""What quantization configs have in common. No key of one is ignored by accident."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

import regex
from pydantic import AfterValidator, AliasChoices, BaseModel, PrivateAttr, model_validator
from pydantic.functional_validators import ModelWrapValidatorHandler

from vllm_plugin_lowbit.formats.stored import CheckpointError

Entry = TypeVar("Entry")
# Writers, transformers and vLLM nest a model's layers in these in different ways.
WRAPPERS = regex.compile(r"^((language_)?model\.)+")


class Settings(BaseModel):
    """Each key is a field, `harmless`, `refused`, or else one of `unknown_keys`.

    A subclass adds to the lists of its bases. A key whose value is null says nothing.
    """

    harmless: ClassVar[str] = ""  # Keys, between spaces, that change no value.
    refused: ClassVar[Mapping[str, str]] = {}  # What a key asks for, unless it is false or empty.

    _unknown: list[str] = PrivateAttr(default_factory=list)

    @model_validator(mode="wrap")
    @classmethod
    def _sort_keys(cls, given: object, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(given, Mapping):
            return validate(given)
        lists = [vars(base) for base in cls.__mro__]
        for each in lists:
            for key, feature in each.get("refused", {}).items():
                if given.get(key):
                    raise RefusedKeyError(key, given[key], feature)
        known = {key for each in lists for key in each.get("harmless", "").split()}
        known |= {key for each in lists for key in each.get("refused", ())} | cls._used_keys(given)
        settings = validate(given)
        settings._unknown = [key for key in given if key not in known and given[key] is not None]
        return settings

    @classmethod
    def _used_keys(cls, given: Mapping[str, Any]) -> set[str]:
        """Of a field's spellings the first counts, so another is used only if it agrees."""
        used = set()
        for name, field in cls.model_fields.items():
            alias = field.validation_alias
            spellings = map(str, alias.choices) if isinstance(alias, AliasChoices) else [name]
            found = [key for key in spellings if key in given]
            used |= {key for key in found if given[key] == given[found[0]]}
        return used

    def unknown_keys(self) -> Iterator[str]:
        """With the path to each, such as `config_groups.group_0.weights.twist`."""
        yield from map(str, self._unknown)
        for name, value in self:
            parts = value.items() if isinstance(value, dict) else [("", value)]
            for label, part in parts:
                path = f"{name}.{label}" if label else name
                if isinstance(part, Settings):
                    yield from (f"{path}.{key}" for key in part.unknown_keys())


class RefusedKeyError(ValueError):
    def __init__(self, key: str, value: object, feature: str) -> None:
        super().__init__(f"lowbit cannot apply {feature}. Use a checkpoint that was made without")
        self.key, self.value = key, value


# AutoRound leaves its own settings in the config of every format that it exports. Those of
# activations are harmless because lowbit chooses how to round these itself.
AUTO_ROUND_NOTES = """
    act_bits act_data_type act_dynamic act_group_size act_sym amp autoround_version batch_size
    block_name_to_quantize dataset disable_opt_rtn enable_alg_ext enable_minmax_tuning
    enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps iters low_gpu_mem_usage
    lr minmax_lr nsamples provider quant_block_list scale_dtype seqlen static_attention_dtype
    static_attention_granularity static_kv_dtype static_kv_granularity to_quant_block_names
    train_bs data_type
"""
# How transformers, optimum and GPTQModel calibrated an AWQ or GPTQ model, and their kernels.
TRANSFORMERS_NOTES = """
    act_group_aware backend batch_size cache_block_outputs damp_auto_increment damp_percent dataset
    disable_exllama exllama_config lm_head max_input_length method model_file_base_name
    model_name_or_path model_seqlen module_name_preceding_first_block mse pad_token_id
    static_groups tokenizer true_sequential use_cuda_fp16 use_exllama
"""
ROTATIONS = dict.fromkeys(
    ("rotation", "rotation_config", "rotation_configs", "spinquant_config", "hadamard_config"),
    "rotations of the activations",
) | {"transform_config": "rotations and other transforms"}
TWO_LEVELS = dict.fromkeys(("super_bits", "super_group_size"), "quantized scales in this format")
EORA = {"adapter": "an adapter that corrects the rounding"}


def is_listed(layer: str, names: list[str] | None) -> bool:
    """Whether any of `names` is a run of whole parts of the layer's name."""
    return any(f".{name}." in f".{layer}." for name in names or ())


def plain_names(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    return {WRAPPERS.sub("", name.strip()): entry for name, entry in entries.items()}


def entry_for(layer: str, by_plain_name: Mapping[str, Entry]) -> Entry | None:
    """The layer's own, or else that of the nearest module around it, such as all the experts."""
    name = WRAPPERS.sub("", layer)
    while name and name not in by_plain_name:
        name = name.rpartition(".")[0]
    return by_plain_name.get(name)


def matches(pattern: str, layer: str, *, anywhere: bool = False) -> bool:
    """Whether a config's regular expression matches the start of a layer's name, or any part."""
    try:
        return (regex.search if anywhere else regex.match)(pattern, layer, timeout=1) is not None
    except (regex.error, TimeoutError) as error:
        raise CheckpointError(
            f"The quantization config's pattern {pattern!r} cannot be matched: {error}."
        ) from None


def _check_group_size(size: int) -> int:
    if size != -1 and size <= 0:
        raise ValueError("a group size is positive, or -1 for one group a row")
    return size


GroupSize = Annotated[int, AfterValidator(_check_group_size)]
