"""How much to speculate. Pure functions of measured costs and measured acceptance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from erne_workers.transport.messages import DraftCosts
from erne_workers.tree import TreeShape

Floats = NDArray[np.float64]

HYSTERESIS = 1.03  # another choice must promise this much more than the current one
NARROW_SHARE = 0.75  # of the nodes that a narrow search expands, so many are among the best of a wide one


@dataclass(frozen=True)
class Limits:
    """What `auto` may do. Operators can change these while the server runs."""

    max_depth: int = 6
    max_nodes: int = 32  # in one request's tree, root included
    top_k: int = 4
    deep_streams: int = 16  # up to this load a replica may use max_depth, and a level less at each doubling
    plain_streams: int = 512  # from this load on, a replica does not speculate
    overlap: bool = True

    def __post_init__(self) -> None:
        if self.max_depth:
            TreeShape(self.max_nodes, self.max_depth, self.top_k)


def depth_ceiling(streams: float, limits: Limits) -> int:
    """The router's part: the deepest that a replica with so many streams may draft."""
    if streams >= limits.plain_streams or not limits.max_depth:
        return 0
    return max(1, limits.max_depth - math.ceil(math.log2(max(1.0, streams / limits.deep_streams))))


@dataclass(frozen=True)
class Costs:
    """Seconds. A forward pass over `tokens[i]` tokens takes `seconds[i]`, plus its attention."""

    tokens: tuple[float, ...] = (1, 256)
    seconds: tuple[float, ...] = (1e-2, 2e-2)
    per_entry: float = 0.0  # for one token to attend to one more cache entry
    per_sequence: float = 0.0  # scheduling and sampling
    priming: float = 0.0  # a step's share of bringing the drafter up to date
    wire: float = 0.0  # a round trip to the drafter, less the drafting
    draft: DraftCosts = field(default_factory=DraftCosts)
    drafter_has_own_device: bool = False

    def forward(self, tokens: Floats | float, context: float = 0.0) -> Floats:
        slope = (self.seconds[-1] - self.seconds[-2]) / (self.tokens[-1] - self.tokens[-2])
        beyond = np.maximum(0, tokens - self.tokens[-1]) * max(slope, self.seconds[-1] / self.tokens[-1] / 2)
        return np.asarray(
            np.interp(tokens, self.tokens, self.seconds) + beyond + tokens * context * self.per_entry
        )


@dataclass(frozen=True)
class Yield:
    """What drafting has been giving. Nodes are sorted into bins, likeliest first."""

    chances: Floats  # [bins] how often a node of this bin is accepted
    nodes: Floats  # [depths, bins] how many such nodes a tree has, on average, at depth 1, 2, ...


@dataclass(frozen=True)
class Choice:
    shape: TreeShape | None = None
    overlap: bool = False  # verify one half of the batch while the other half is drafted
    tokens_per_second: float = 0.0

    @property
    def depth(self) -> int:
        return self.shape.levels if self.shape else 0


def _best_at(
    depth: int, overlap: bool, streams: int, context: float, costs: Costs, gives: Yield, limits: Limits
) -> Choice:
    batch = streams / 2 if overlap else streams
    nodes = batch * gives.nodes[:depth].sum(0)
    offered, gained = np.append(0, nodes.cumsum()), np.append(0, (nodes * gives.chances).cumsum())
    most = min(offered[-1], batch * (limits.max_nodes - 1))
    drafts = np.unique(np.geomspace(1, max(1, most), 24).round())
    tokens = batch + np.interp(drafts, offered, gained)
    verifying = costs.forward(batch + drafts, context) + batch * costs.per_sequence

    best = Choice()
    for top_k in sorted({1, min(2, limits.top_k), limits.top_k}):
        # A narrow search is cheaper, but finds the best nodes only while few are wanted.
        found = drafts <= max(1, batch * depth * top_k * NARROW_SHARE if top_k < limits.top_k else math.inf)
        shape = TreeShape(min(limits.max_nodes, 1 + top_k + (depth - 1) * top_k**2), depth, top_k)
        drafting = costs.draft.seconds(math.ceil(batch), shape) + costs.priming
        hidden = costs.wire + drafting * costs.drafter_has_own_device if overlap else 0.0
        seconds = np.maximum(verifying, hidden) + costs.wire + drafting - hidden
        rate = float((tokens / seconds)[found].max())
        if rate > best.tokens_per_second:
            best = Choice(shape, overlap, rate)
    return best


def choose(
    streams: int, context: float, ceiling: int, costs: Costs, gives: Yield, limits: Limits, current: Choice
) -> Choice:
    """Before drafting: the tree to ask for, given `streams` sequences with `context` tokens on average."""
    plain = streams / float(costs.forward(streams, context) + streams * costs.per_sequence)
    options = [Choice(tokens_per_second=plain)] + [
        _best_at(depth, overlap, streams, context, costs, gives, limits)
        for depth in range(1, min(ceiling, limits.max_depth) + 1)
        for overlap in ((False, True) if limits.overlap and streams > 1 else (False,))
    ]

    def merit(option: Choice) -> float:
        stays = (option.depth, option.overlap) == (current.depth, current.overlap)
        return option.tokens_per_second * (HYSTERESIS if stays else 1)

    return max(options, key=merit)


def share_nodes(
    chances: Sequence[Floats], streams: int, other_tokens: int, context: float, costs: Costs, drafting: float
) -> list[int]:
    """After drafting: how many drafts of each tree to verify, for the most tokens per second.

    `chances` has, for each tree, its drafts' chances of being accepted, in falling order. `other_tokens`
    are in the pass anyway, beside the roots of all `streams`; `drafting` is what a step waits for trees.
    """
    pooled = np.concatenate(chances)
    order = np.argsort(-pooled, kind="stable")
    tokens = streams + np.append(0, pooled[order].cumsum())
    passes = costs.forward(streams + other_tokens + np.arange(len(tokens), dtype=np.float64), context)
    seconds = passes - passes[0] + costs.forward(streams, context) + streams * costs.per_sequence + drafting
    owners = np.repeat(np.arange(len(chances)), [len(own) for own in chances])
    shares: list[int] = np.bincount(
        owners[order[: np.argmax(tokens / seconds)]], minlength=len(chances)
    ).tolist()
    return shares
