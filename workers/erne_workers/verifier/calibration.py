"""What the drafter's scores are worth, learnt from the text that followed."""

import numpy as np
from numpy.typing import NDArray

from erne_workers.tree import MAX_NODES, Tree
from erne_workers.verifier.policy import Floats, Yield

_EDGES = np.array([0.95, 0.85, 0.75, 0.65, 0.55, 0.45, 0.36, 0.28, 0.21, 0.15, 0.1, 0.06, 0.03, 0.015])
_NOMINAL = (np.append(1, _EDGES) + np.append(_EDGES, 0)) / 2
_BINS = len(_NOMINAL)
_SURPRISES = -np.log(_EDGES)
_MEMORY = 500  # trees
_PRIOR = 3  # nodes a bin; enough to start from the drafter's own word


def _bins(scores: list[float]) -> NDArray[np.intp]:
    return np.searchsorted(_SURPRISES, np.negative(scores))


class Calibration:
    """The text does not depend on the tree, so every drafted node can be marked, verified or not."""

    def __init__(self) -> None:
        self._drafted, self._accepted = np.full(_BINS, float(_PRIOR)), _PRIOR * _NOMINAL
        self._chances = _NOMINAL
        # Until a depth has been tried, assume one node there, 0.7 times as likely as its parent.
        self._nodes = np.zeros((MAX_NODES, _BINS))
        self._nodes[np.arange(MAX_NODES), _bins([np.log(0.7) * (d + 1) for d in range(MAX_NODES)])] = 1
        self._trees = np.ones(MAX_NODES)

    def chances(self, tree: Tree) -> Floats:
        """For each draft of a tree that is ordered by score, its chance of being accepted."""
        return np.minimum.accumulate(self._chances[_bins(tree.scores[1:])])

    def gives(self) -> Yield:
        return Yield(self._chances, self._nodes / self._trees[:, None])

    def learn(self, outcomes: list[tuple[Tree, int, list[int]]], weight: float = 1.0) -> None:
        """Each outcome is a tree, the levels it was drafted to, and the tokens that came after its root."""
        scores: list[float] = []
        depths: list[int] = []
        hits: list[float] = []
        reached = np.zeros(MAX_NODES)
        for tree, levels, following in outcomes:
            scores += tree.scores[1:]
            depths += tree.depths[1:]
            reached[:levels] += weight
            node: int | None = 0
            for token in following:
                if node is None or (node := tree.child(node, token)) is None:
                    break
                hits.append(tree.scores[node])
        bins, fading = _bins(scores), np.exp(-reached / _MEMORY)
        self._trees = self._trees * fading + reached
        self._nodes *= fading[:, None]
        np.add.at(self._nodes, (np.array(depths, dtype=np.intp) - 1, bins), weight)
        # A bin forgets only as it is refilled, so one that falls out of use keeps its last estimate.
        drafted = weight * np.bincount(bins, minlength=_BINS)
        kept = np.exp(-drafted / _MEMORY)
        self._drafted = self._drafted * kept + drafted
        self._accepted = self._accepted * kept + weight * np.bincount(_bins(hits), minlength=_BINS)
        self._chances = np.minimum(1, self._accepted / self._drafted)
