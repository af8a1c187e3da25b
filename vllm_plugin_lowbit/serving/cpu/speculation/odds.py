"""Learns how likely a guess is to be right, from the guesses that came before."""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

# How far one guess moves the log-odds of its kind for all requests, and of its family for its own.
SHARED_RATE, OWN_RATE = 0.03, 0.15


class Guess(NamedTuple):
    token: int
    family: str
    grade: Hashable  # With the family, this tells the guesses apart that fare differently.
    prior: float  # The log-odds of being right, before anything is learned.


class Odds:
    """Logistic regression for one request. `shared` has the weights that outlast it."""

    def __init__(self, shared: defaultdict[Hashable, float]) -> None:
        self._shared = shared
        self._own: defaultdict[str, float] = defaultdict(float)

    def of(self, guess: Guess) -> float:
        learned = self._shared[guess.family, guess.grade] + self._own[guess.family]
        return 1 / (1 + math.exp(-guess.prior - learned))

    def learn(self, guess: Guess, token: int) -> None:
        surprise = (guess.token == token) - self.of(guess)
        self._shared[guess.family, guess.grade] += SHARED_RATE * surprise
        self._own[guess.family] += OWN_RATE * surprise
