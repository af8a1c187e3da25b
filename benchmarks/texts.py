"""Short passages of prose from Python's reference manual, which every installation has."""

from pydoc_data.topics import topics

from transformers import PreTrainedTokenizerBase


def paragraphs() -> list[str]:
    found = (
        " ".join(paragraph.split())
        for name in sorted(topics)
        for paragraph in topics[name].split("\n\n")
        if paragraph[:1].isalpha()
    )
    return list(dict.fromkeys(found))


def passages(tokenizer: PreTrainedTokenizerBase, count: int, length: int) -> list[list[int]]:
    """The starts of `count` paragraphs, spread over the whole manual."""
    encoded = [tokens[:length] for tokens in map(tokenizer.encode, paragraphs())]
    whole = [tokens for tokens in encoded if len(tokens) == length]
    return whole[:: len(whole) // count][:count]
