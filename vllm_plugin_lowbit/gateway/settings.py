"""Each listed model's flags and names, all checked before any model starts."""

import os
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence

from vllm_plugin_lowbit.gateway.entry import Entry
from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.serving.ownership import options_in
from vllm_plugin_lowbit.serving.server.command import PORT_FLAGS, ServeCommand
from vllm_plugin_lowbit.serving.server.flags import short_names


def read_flags(entries: Sequence[Entry], words: Sequence[str]) -> tuple[Namespace, list[Namespace]]:
    """The port's, and each model's. An entry's `names` are then all that it answers to."""
    command = ServeCommand()
    port, models = command.parse(words), []
    for entry in entries:
        try:
            models.append(_flags_of(entry, command.parse([*words, *entry.flags]), port))
        except ValueError as error:
            raise ValueError(f"In the flags of {entry.names[0]}: {error}") from None
    firm = Counter(name for pair in zip(entries, models, strict=True) for name in names_of(*pair))
    if twice := [name for name, count in firm.items() if count > 1]:
        raise ValueError(
            f"Two models are named {twice[0]}. A TOML file can give each its own names."
        )
    short = Counter(name for entry in entries for name in set(entry.short_names))
    for entry, flags in zip(entries, models, strict=True):
        entry.names += [name for name in entry.short_names if short[name] == 1 and not firm[name]]
        flags.served_model_name = entry.names = list(dict.fromkeys(entry.names))
    return port, models


def names_of(entry: Entry, flags: Namespace) -> list[str]:
    """With those of its adapters."""
    return [*entry.names, *(adapter.name for adapter in flags.lora_modules or ())]


def _flags_of(entry: Entry, flags: Namespace, port: Namespace) -> Namespace:
    for name in PORT_FLAGS:
        if getattr(flags, name) != getattr(port, name):
            raise ValueError(
                f"--{name.replace('_', '-')} is for all models. Give it to the command."
            )
    flags.model = entry.model
    options_in(flags.additional_config)
    if entry.mmproj:
        options = {"mmproj": entry.mmproj} | flags.additional_config.get(NAME, {})
        flags.additional_config = flags.additional_config | {NAME: options}
    if flags.served_model_name:
        entry.names, entry.short_names = list(flags.served_model_name), []
    elif entry.names == [entry.model] and not os.access(entry.model, os.F_OK):
        entry.short_names = short_names(entry.model)
    return flags
