"""The options under `--additional-config '{"lowbit": {...}}'`."""

from dataclasses import dataclass
from typing import Any, Literal, get_args, get_type_hints

from vllm_plugin_lowbit.installation import NAME


@dataclass(frozen=True)
class Options:
    activations: Literal["auto", "float"] = "auto"
    weights: Literal["int8", "int4", "fp8", "keep"] = "int8"


def parse_options(additional_config: Any, defaults: Options) -> Options:
    given = additional_config.get(NAME, {}) if isinstance(additional_config, dict) else {}
    choices = {key: get_args(hint) for key, hint in get_type_hints(Options).items()}
    if not isinstance(given, dict):
        raise ValueError(
            f"lowbit's options are {given!r}, not an object with keys {list(choices)}."
        )
    for key, value in given.items():
        if key not in choices:
            raise ValueError(f"lowbit has no option {key!r}. Choose from: {', '.join(choices)}.")
        if value not in choices[key]:
            raise ValueError(
                f"lowbit's option {key!r} cannot be {value!r}. "
                f"Choose from: {', '.join(choices[key])}."
            )
    return Options(**vars(defaults) | given)
