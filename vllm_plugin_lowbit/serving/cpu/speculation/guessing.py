"""One request's guesses, from lookup and from a model that drafts, and how each has fared."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from vllm_plugin_lowbit.serving.cpu.speculation.lookup import COPYING, Lookup, Match

HOPELESS = 0.03  # The chance below which a draft is not worth even its sampling.
USUAL_MODEL_CHANCE = 0.6
# How fast a request's own figure follows the model's guesses, and returns while it is not asked.
FOLLOWING, RETURNING = 0.05, 0.01
# Likewise the figure that it returns to, which all share. So a useless model is seldom asked.
ALL_FOLLOWING, ALL_RETURNING, USUAL_SHIFT = 0.03, 0.0005, "shift of the usual chance"
MODEL = "model"
CONFIDENCE_GRADES = 8

# Takes the tokens so far, and gives the next one with its probability, if it can.
AskModel = Callable[[Sequence[int]], tuple[int, float] | None]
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


class Draft(NamedTuple):
    token: int
    chance: float  # That it is kept, for which all before it must be right too.
    is_modelled: bool


class Prices(NamedTuple):
    """In seconds, for the coming step."""

    steps: Sequence[float]  # With no draft of this request's, with one, and so on up to the limit.
    tokens: float  # That the step gives without them.
    asking: float = 0.0  # The draft model, for one token.
    catching_up: float = 0.0  # The draft model, for this step's share of what it has not read.


class Guesser:
    def __init__(
        self, tokens: Sequence[int], is_greedy: bool, shared: defaultdict[Hashable, float]
    ) -> None:
        self._lookup, self._odds, self._is_greedy = Lookup(tokens), Odds(shared), is_greedy
        self._shared = shared
        self._model_chance = self._usual_chance
        self._awaited: list[tuple[int, Guess | None]] = []  # Each draft, and the model's guess.

    @property
    def length(self) -> int:
        return len(self._lookup.tokens)

    @property
    def _usual_chance(self) -> float:
        return USUAL_MODEL_CHANCE + self._shared[USUAL_SHIFT]

    def follow(self, tokens: Sequence[int]) -> None:
        """Takes the request's new tokens. A guess teaches as much whether or not it was sent."""
        for token, (draft, guess) in zip(tokens, self._awaited, strict=False):
            if guess:
                self._odds.learn(guess, token)
                was_right = guess.token == token
                self._model_chance += FOLLOWING * (was_right - self._model_chance)
                self._shared[USUAL_SHIFT] += ALL_FOLLOWING * (was_right - self._usual_chance)
            if draft != token:
                break
        has_missed_steps, self._awaited = len(tokens) > len(self._awaited) + 2, []
        self._shared[USUAL_SHIFT] *= 1 - ALL_RETURNING
        self._model_chance += RETURNING * (self._usual_chance - self._model_chance)
        if has_missed_steps:
            self._lookup.extend(tokens[:-1])
            tokens = tokens[-1:]
        for token in tokens:
            if guess := self._looked_up(self._lookup.match):
                self._odds.learn(guess, token)
            self._lookup.append(token)

    def drafts(
        self, prices: Prices, ends: Collection[int | None], vocabulary: int, ask: AskModel | None
    ) -> list[Draft]:
        """Stops before a token in `ends`, since a step gives the token after its drafts anyway."""
        tokens, match = self._lookup.tokens, self._lookup.match
        drafts: list[Draft] = []
        chance, expected, spent = 1.0, prices.tokens, prices.catching_up
        for now, with_one_more in zip(prices.steps, prices.steps[1:], strict=False):
            guess, modelled = self._looked_up(match), None
            own = self._odds.of(guess) if guess else 0.0
            # The model pays if the tokens that it adds come faster than the step's others.
            gain, longer = chance * (now + spent) / expected, with_one_more - now
            model_chance = own + (1 - own) * self._model_chance
            alone = max(0.0, gain * own - longer)
            has_asked = any(earlier for _, earlier in self._awaited)
            cost = prices.asking + (0 if has_asked else prices.catching_up)
            if ask and gain * model_chance - longer - alone > cost and (answer := ask(tokens)):
                modelled = self._modelled(*answer, guess)
                spent += prices.asking
                if not guess or self._odds.of(modelled) > own:
                    guess, own = modelled, self._odds.of(modelled)
            if guess is None:
                break
            self._awaited.append((guess.token, modelled))
            chance *= own
            if chance < HOPELESS or guess.token in ends or guess.token >= vocabulary:
                break
            drafts.append(Draft(guess.token, chance, guess.family == MODEL))
            expected += chance
            tokens.append(guess.token)
            match = self._lookup.after(match)
        del tokens[len(tokens) - len(drafts) :]
        return drafts

    def _looked_up(self, match: Match) -> Guess | None:
        if not match.length:
            return None
        prior = 1.35 * math.log(match.strength) - 1.9
        grade = match.length.bit_length(), match.is_nearby, self._is_greedy
        family = "short match" if match.strength < COPYING else "long match"
        return Guess(self._lookup.tokens[match.source], family, grade, prior)

    def _modelled(self, token: int, probability: float, looked_up: Guess | None) -> Guess:
        support = 0.0  # What lookup says for the token, or against it.
        if looked_up:
            chance = self._odds.of(looked_up)
            support = 0.5 + 2 * chance if looked_up.token == token else -2 * chance
        grade = int(probability * CONFIDENCE_GRADES), round(support), self._is_greedy
        return Guess(token, MODEL, grade, 3.6 * probability - 1.3 + support)
