"""Drops two warnings about what is always so on our CPU platform, which alone installs this.

No setting turns off one warning. This can go once neither is given on a CPU that compiles nothing.
"""

import logging

EXPECTED = {
    "vllm.config.vllm": "Inductor compilation was disabled",
    "torch.utils.cpp_extension": "No CUDA runtime is found",
}


def drop_expected_warnings() -> None:
    for name in EXPECTED:
        logging.getLogger(name).addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(EXPECTED[record.name])
