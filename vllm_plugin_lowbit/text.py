"""Printing text that may come from a file or a model."""

import re

CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """With terminal codes and other invisible characters spelled out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def without_control_codes(text: str) -> str:
    """For prose, which keeps its lines, its tabs, and the invisible parts of scripts and emoji."""
    return CONTROL_CODE.sub(lambda code: printable(code[0]), text)
