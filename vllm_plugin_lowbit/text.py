"""Printing text that may come from a file."""


def printable(text: object) -> str:
    """With terminal codes and other invisible characters spelled out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))
