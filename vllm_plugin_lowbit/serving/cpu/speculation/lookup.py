"""Guesses that a text goes on as it did where its last tokens stood before."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

ORDERS = (8, 4, 2, 1)  # The lengths of the runs of tokens that are indexed.
LONGEST = 24  # A longer match is no likelier to go on.
COPYING = 4  # From this length on, a match is taken for a passage that is being copied.
# After a change, a copy mostly goes on within this many tokens, which counts for a longer match.
NEARBY, NEARBY_BONUS = 24, 3


class Match(NamedTuple):
    source: int = 0  # Where the guess is. The `length` tokens before it equal the text's last ones.
    length: int = 0
    left_at: int = 0  # The source at which the last copy broke off, or 0.

    @property
    def is_nearby(self) -> bool:
        return 0 < self.left_at <= self.source < self.left_at + NEARBY

    @property
    def strength(self) -> int:
        return self.length and self.length + NEARBY_BONUS * self.is_nearby


class Lookup:
    """One request's tokens. Each new one costs the same, however many there are."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens: list[int] = []
        self._latest: dict[int, int] = {}  # Where each run last ended, by its hash.
        self.extend(tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        """Cheaper than appending each, since only the last one's match is looked for."""
        known = len(self.tokens)
        self.tokens += tokens[:-1]
        for order in ORDERS:
            start = max(0, known + 1 - order)
            runs = zip(*(self.tokens[start + first :] for first in range(order)), strict=False)
            self._latest.update(zip(map(hash, runs), count(start + order)))
        self.match = Match()
        self.append(tokens[-1])

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.match = self.after(self.match)
        for order in ORDERS:
            self._latest[hash(tuple(self.tokens[-order:]))] = len(self.tokens)

    def after(self, match: Match) -> Match:
        """The best match, now that `tokens` has one more than it had for this one.

        It changes nothing, so a caller may add guesses to `tokens` and take them off again.
        """
        tokens, (source, length, left_at) = self.tokens, match
        best = Match(left_at=left_at)
        if length and tokens[source] == tokens[-1]:
            best = Match(source + 1, min(length + 1, LONGEST), left_at)
            if length >= ORDERS[0]:
                return best
        elif match.strength >= COPYING:
            best = Match(left_at=source)
        start = best.left_at
        near = range(start, min(start + NEARBY, len(tokens))) if start else ()
        sources = [place for place in near if tokens[place - 1] == tokens[-1]]
        sources += (self._latest.get(hash(tuple(tokens[-order:])), 0) for order in ORDERS)
        found = (Match(each, self._length_at(each), start) for each in dict.fromkeys(sources))
        return max(best, *found, key=lambda each: each.strength)

    def _length_at(self, source: int) -> int:
        tokens, length = self.tokens, 0
        while length < min(source, LONGEST) and tokens[source - 1 - length] == tokens[-1 - length]:
            length += 1
        return length
