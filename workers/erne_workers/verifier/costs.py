"""What a step costs on this device: measured at start-up, and kept current."""

import time
from dataclasses import replace

import numpy as np

from erne_workers.attention.batch import PAGE_SIZE, pages_for
from erne_workers.runtime.plan import Span, StepPlan
from erne_workers.runtime.runner import Runner
from erne_workers.transport.messages import DraftCosts, DraftReply
from erne_workers.tree import Tree, TreeShape
from erne_workers.verifier.policy import Costs

_TOKEN_COUNTS = (1, 4, 8, 12, 16, 24, 32, 64, 128)
_ROUNDS = 6
_SMOOTHING = 0.05


def measure_forward(runner: Runner, max_model_len: int) -> Costs:
    """Call before serving: it scribbles on the cache."""

    def plan(tokens: int, context: int) -> StepPlan:
        pages = [page % runner.pages for page in range(pages_for(context + PAGE_SIZE))]
        sizes = [min(8, tokens - start) for start in range(0, tokens, 8)]
        trees = [Tree([0] * size, [-1] + [0] * (size - 1), [0.0] * size) for size in sizes]
        return StepPlan.build([Span(tree.tokens, context, pages, len(tree), tree) for tree in trees])

    def seconds(step: StepPlan) -> float:
        began = time.perf_counter()
        runner.run(step)
        runner.backend.wait()
        return time.perf_counter() - began

    counts, long = runner.token_counts or _TOKEN_COUNTS, max(1, min(1024, max_model_len - 2))
    plans = [plan(tokens, 0) for tokens in counts] + [plan(16, long)]
    # Taking the sizes in turn spreads a noisy moment over all of them.
    *curve, with_context = np.min([[seconds(step) for step in plans] for _ in range(_ROUNDS)], axis=0)
    rising = np.minimum.accumulate(curve[::-1])[::-1]
    per_entry = max(0.0, float(with_context) - float(np.interp(16, counts, rising))) / (16 * long)
    points: list[tuple[float, float]] = list(zip(counts, rising.tolist()))
    if runner.token_counts:  # one token more than a bucket holds costs as much as the next bucket
        jumps = [(smaller + 0.5, cost) for smaller, (_, cost) in zip(counts, points[1:])]
        points = sorted(points + jumps)
    return Costs(tuple(tokens for tokens, _ in points), tuple(cost for _, cost in points), per_entry)


def _follow(estimate: float, sample: float, floor: float = 0.0) -> float:
    """A moving average that one stall cannot throw far."""
    return estimate + _SMOOTHING * (min(sample, 3 * estimate + floor) - estimate)


class CostTracker:
    def __init__(self, measured: Costs) -> None:
        self._measured = measured
        self._draft = DraftCosts()
        self._forward_scale = self._draft_scale = 1.0
        self._per_sequence = 0.0
        self._wire: float | None = None

    def current(self) -> Costs:
        forward, draft = self._forward_scale, self._draft_scale
        return replace(
            self._measured,
            seconds=tuple(forward * seconds for seconds in self._measured.seconds),
            per_entry=forward * self._measured.per_entry,
            per_sequence=self._per_sequence,
            wire=self._wire or 0.0,
            draft=DraftCosts(*(draft * cost for cost in vars(self._draft).values())),
        )

    def saw_step(self, sequences: int, tokens: int, context: float, forward: float, rest: float) -> None:
        expected = float(self._measured.forward(tokens, context))
        self._forward_scale = _follow(self._forward_scale, forward / expected)
        self._per_sequence = _follow(self._per_sequence, rest / sequences, floor=1e-4)

    def saw_draft(
        self, sequences: int, shape: TreeShape, slots: int, reply: DraftReply, round_trip: float
    ) -> None:
        self._draft = reply.costs
        if expected := reply.costs.seconds(sequences, shape, slots):
            self._draft_scale = _follow(self._draft_scale, reply.seconds / expected)
        wire = max(0.0, round_trip - reply.seconds)
        self._wire = min(wire, 1e-3) if self._wire is None else _follow(self._wire, wire, floor=5e-3)
