"""Learns what a step costs by its number of tokens, from the steps that really run."""

import math

import numpy as np

KNOTS = np.log([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 17, 24, 32, 48, 64, 128, 256, 1024, 1 << 16])
FREE_TOKENS = 7  # Until it has seen steps: with so many, arithmetic takes as long as memory.
# Variances of a logarithm: of one timing, of the machine's drift in a step, of the first guess.
NOISE, DRIFT, UNKNOWN = 0.05**2, 0.02**2, 100.0
SHAPE = 0.25**2  # Of the curve, between numbers of tokens that differ by a factor of e.
FORGETTING = 1e-3  # A size that once seemed too costly is tried again in the end.
MOST_SURPRISE = 2  # In standard deviations. Beyond it, something else probably had the core.


class StepCost:
    """A Kalman filter on the logarithm of the cost, which is a straight line between two knots.

    A longer context or a busier machine moves the whole curve, so a size that is seldom seen keeps
    up with the others. One that was never seen follows its neighbours.
    """

    def __init__(self) -> None:
        self.is_known = False
        self._prior = np.log(np.hypot(1, np.exp(KNOTS) / FREE_TOKENS))
        self._prior_spread = SHAPE * np.minimum.outer(KNOTS, KNOTS)
        self._mean, self._spread = self._prior.copy(), self._prior_spread + UNKNOWN

    def seconds(self, first: int, count: int = 1) -> list[float]:
        """For steps of `first` tokens and more. None costs less than a smaller one."""
        logs = np.interp(np.log(np.arange(first, first + count)), KNOTS, self._mean)
        return np.exp(np.maximum.accumulate(logs)).tolist()

    def observe(self, tokens: int, seconds: float) -> None:
        self.is_known = True
        self._mean += FORGETTING * (self._prior - self._prior[0] + self._mean[0] - self._mean)
        self._spread += DRIFT + FORGETTING * (self._prior_spread - self._spread)
        places = np.arange(len(KNOTS))
        weights = (1 - abs(places - np.interp(math.log(tokens), KNOTS, places))).clip(min=0)
        shared = self._spread @ weights
        variance = weights @ shared + NOISE
        limit = MOST_SURPRISE * math.sqrt(variance)
        surprise = min(max(math.log(seconds) - weights @ self._mean, -limit), limit)
        self._mean += shared * (surprise / variance)
        self._spread -= np.outer(shared, shared / variance)
