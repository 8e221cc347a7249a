"""How well a made-up drafter drafts ahead. Its figures are stated, from measurements of real models."""

from typing import NamedTuple

import numpy as np

from erne_workers.arrays import Floats, Ints
from erne_workers.drafter.eagle import EagleExpander
from erne_workers.drafter.sibling import SiblingExpander
from erne_workers.simulation.trees import VOCAB
from erne_workers.speculation.forest import Forest
from erne_workers.transport.draft_messages import MAX_GUESSES

# Logits. Ranks are close together, so that every guess goes to the node where verification will end.
_RANK_STEP = 0.01
_CERTAIN = 50.0
_NEVER = 1000.0
_LOWEST_RANK = 7  # of a hit: a drafter looks at only the first few tokens after each node
_MISS = -1  # in place of a rank


class AheadQuality(NamedTuple):
    """How well one kind of drafter drafts ahead."""

    guesses: int  # for each sequence, while there is room for them
    hit_rate: float  # of steps, with so many guesses
    shortening: float  # the share of accepted drafts that it loses, for want of the newest features

    def stale_acceptance(self, acceptance: float) -> float:
        """Return the acceptance probability at which a long chain loses that share."""
        accepted_drafts = (1 - self.shortening) * acceptance / (1 - acceptance)
        return accepted_drafts / (1 + accepted_drafts)


# docs/rehearsal.md says where the figures come from.
EAGLE_AHEAD = AheadQuality(EagleExpander.guesses_per_sequence, hit_rate=0.67, shortening=0.15)
SIBLING_AHEAD = AheadQuality(SiblingExpander.guesses_per_sequence, hit_rate=0.8, shortening=0.0)


def _ranks_of_outcomes(trees: int, quality: AheadQuality, rng: np.random.Generator) -> Ints:
    """Draw the place of each tree's true outcome among the guesses. Hits grow as the log of their number."""
    luck = rng.random(trees) / quality.hit_rate  # with all the guesses, a hit is below 1
    ranks = ((1 + quality.guesses) ** np.minimum(luck, 1) - 1).astype(np.int64)
    guesses = min(quality.guesses, MAX_GUESSES // trees)
    return np.where(ranks < guesses, np.minimum(ranks, _LOWEST_RANK), _MISS)


def guessing_logits(
    forest: Forest, right_tokens: Ints, quality: AheadQuality, rng: np.random.Generator
) -> Floats:
    """Return logits [nodes, VOCAB] whose guesses hit as stated, given the right token after each node."""
    nodes = np.arange(len(forest))
    outcome_ranks = _ranks_of_outcomes(len(forest.sizes), quality, rng)[forest.tree]

    # A child's token is no outcome, so it has no rank. The right token is put in among the wrong ones.
    (children,) = forest.depths.nonzero()
    is_held = np.zeros((len(forest), VOCAB), np.bool_)
    is_held[forest.parent_nodes[children], forest.tokens[children]] = True
    is_wrong_outcome = ~is_held
    is_wrong_outcome[nodes, right_tokens] = False
    ranks = is_wrong_outcome.cumsum(axis=1) - 1
    logits = np.where(is_held, -_CERTAIN, -_RANK_STEP * ranks)
    logits[nodes, right_tokens] = np.where(
        outcome_ranks == _MISS, -_NEVER, -_RANK_STEP * (outcome_ranks - 0.5)
    )

    goes_on = is_held[nodes, right_tokens]
    logits[nodes[goes_on], right_tokens[goes_on]] = _CERTAIN
    return logits
