"""Keeps vLLM's running commentary out of the server's log, unless the user has set up the log.

Much of it is about GPUs, and is untrue here. vLLM has one level for all its lines, and sets up
logging anew in each process.
"""

import logging
import os
import resource
from argparse import Namespace
from typing import Any

from huggingface_hub.utils import disable_progress_bars
from vllm.config import LoggingConfig
from vllm.logger import DEFAULT_LOGGING_CONFIG

from vllm_plugin_lowbit.serving.log_lines import FEW_FILES

BRIEF = "LOWBIT_BRIEF_LOG"  # In the environment, which a server's processes inherit.
KEPT_LOGGERS = ("vllm.lowbit", "vllm.v1.metrics", "vllm.entrypoints.openai.models.serving")
# These warn of what is usual for a model.
ROUTINE = (
    "Default vLLM sampling parameters have been overridden",
    "For gpt-oss, we ignore --enable-auto-tool-choice",
    "The chat template requires system-first ordering",
)
ENOUGH_FILES = 4096


def choose_log(flags: Namespace) -> None:
    asks_for_lines = flags.enable_log_requests or flags.enable_logging_iteration_details
    has_level = "VLLM_LOGGING_LEVEL" in os.environ or hasattr(flags, "log_level")
    has_config = getattr(flags, "logging_config", LoggingConfig()) != LoggingConfig()
    if not (asks_for_lines or has_level or has_config):
        os.environ[BRIEF] = "1"
        shorten_log()
    if not flags.use_tqdm_on_load and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        disable_progress_bars()
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= ENOUGH_FILES:
        FEW_FILES.drop()


def is_brief() -> bool:
    return BRIEF in os.environ


def shorten_log() -> None:
    """Does nothing outside a server that has chosen so."""
    if is_brief():
        handlers: Any = DEFAULT_LOGGING_CONFIG["handlers"]
        handlers["vllm"]["filters"] = [_is_kept]
        for handler in logging.getLogger("vllm").handlers:
            handler.addFilter(_is_kept)


def _is_kept(record: logging.LogRecord) -> bool:
    is_warning = record.levelno > logging.INFO and not str(record.msg).startswith(ROUTINE)
    return is_warning or record.name.startswith(KEPT_LOGGERS)
