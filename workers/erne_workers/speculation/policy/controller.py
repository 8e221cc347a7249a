"""Runs the policy: decides what `auto` drafts and verifies in each step, and learns from what came of it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from erne_workers.arrays import EMPTY, Floats, Ints
from erne_workers.speculation.chains import Chains
from erne_workers.speculation.forest import Forest
from erne_workers.speculation.interfaces import AUTO, BatchView, Proposer
from erne_workers.speculation.policy import selection
from erne_workers.speculation.policy.account import TimeAccount, Workload
from erne_workers.speculation.policy.ahead import AheadComparison
from erne_workers.speculation.policy.calibration import AcceptanceStats
from erne_workers.speculation.policy.cost_tracker import CostTracker
from erne_workers.speculation.policy.labeler import DraftLabeler
from erne_workers.speculation.policy.limits import Limits
from erne_workers.speculation.policy.planner import (
    MIN_GAIN,
    DraftPlan,
    best_plan,
    candidate_plans,
    drafts_worth_verifying,
    required_gain,
)
from erne_workers.speculation.shape import TreeShape

NO_DRAFTS = DraftPlan()

LEARNING_INTERVAL = 8  # steps between updates of the calibration and the costs
REPLANNING_INTERVAL = 32  # the most steps that a plan stands for
MAX_PAYBACK_STEPS = 256  # in which priming a drafter must pay for itself
PROBE_SHARE = 0.005  # of the time, for full-size drafts that keep the deeper levels calibrated
MAX_PROBE_PAUSE = 10.0  # seconds by which one slow probe can put off the next


class _Load(NamedTuple):
    """What a plan is made for. It is rounded, so that similar batches share a plan."""

    streams: int
    sampling_share: float  # of the streams, those with a temperature above 0
    min_gain: float
    ceiling: int
    limits: Limits


class _CachedPlan(NamedTuple):
    plan: DraftPlan
    expires: int  # the step at which it is made anew


class Probe(NamedTuple):
    """One row's full-size draft. Without it, a plan would never learn that a larger one has begun to pay."""

    row: int
    shape: TreeShape


def _round_to_four_bits(count: int) -> int:
    dropped_bits = max(0, count.bit_length() - 4)
    return count >> dropped_bits << dropped_bits


class SpeculationController:
    """The state of `auto` on one verifier. The time account says whether to speculate, the planner how."""

    def __init__(
        self, batch: BatchView, proposer: Proposer, tracker: CostTracker, clock: Callable[[], float]
    ) -> None:
        self._batch = batch
        self._proposer = proposer
        self._clock = clock
        self.tracker = tracker
        self.costs = tracker.current()
        self.account = TimeAccount(tracker.startup_costs)
        self.labeler = DraftLabeler(batch)

        # The router sets these two.
        self.limits = Limits()
        self.ceiling = self.limits.max_depth

        self.current_plan = NO_DRAFTS
        self._plans: dict[_Load, _CachedPlan] = {}
        # By the load's magnitude.
        self._ahead_comparisons = defaultdict[int, AheadComparison](AheadComparison)
        self._last_planned: tuple[_Load, Ints] | None = None
        self._steps = 0
        self._last_idle_step = 0
        self._next_probe_at = 0.0

    @property
    def max_depth(self) -> int:
        return min(self.ceiling, self.limits.max_depth)

    def may_speculate(self, workload: Workload) -> bool:
        """Whether this step's `auto` rows may draft at all, from any source."""
        is_drafting = self.current_plan.shape is not None
        if not self.max_depth or self.account.is_spent(is_drafting):
            self.stop_drafting()
            return False
        return self.account.has_fresh_baseline(workload)

    def stop_drafting(self) -> None:
        self.current_plan = NO_DRAFTS

    def note_idle(self) -> None:
        """The batch has drained, so the next requests begin a new burst."""
        self._last_idle_step = self._steps

    def plan(self, rows: Ints) -> DraftPlan | None:
        """What the `auto` rows among these ask their drafter for in this step.

        None means that the account is saving up for a priming, so no other source may spend it either.
        """
        sampling_rows = np.count_nonzero(self._batch.temperatures[rows])
        load = _Load(
            streams=_round_to_four_bits(len(rows)),
            sampling_share=round(4 * sampling_rows / len(rows)) / 4,
            min_gain=required_gain(len(rows), self._steps - self._last_idle_step),
            ceiling=self.ceiling,
            limits=self.limits,
        )
        self._last_planned = load, rows
        plan = (self._plans.get(load) or self._replan(load, rows)).plan

        starts_drafting = plan.shape and not self.current_plan.shape
        if starts_drafting and not self.account.covers(self._priming_seconds(rows)):
            return None
        if self._may_draft_ahead(plan) and self._ahead_comparisons[len(rows).bit_length()].drafts_ahead():
            plan = replace(plan, ahead=True)
        self.current_plan = plan
        return plan

    def _may_draft_ahead(self, plan: DraftPlan) -> bool:
        """A drafter that shares the verifier's cores cannot work meanwhile, and overlap hides it already."""
        is_allowed = self.limits.draft_ahead and self.costs.drafter_has_own_device
        return is_allowed and plan.shape is not None and not plan.overlap

    def settle(self, workload: Workload, tokens: int, seconds: float, *, only_probed: bool) -> None:
        """Book a step that speculated, and generated so many tokens."""
        gain = self.account.settle_speculative(workload, tokens, seconds)
        if only_probed:
            # A probe can cost more than the cost model foretold.
            pause = min(-gain / PROBE_SHARE, MAX_PROBE_PAUSE)
            self._next_probe_at = max(self._next_probe_at, self._clock() + pause)
        elif self._may_draft_ahead(self.current_plan):
            comparison = self._ahead_comparisons[workload.streams.bit_length()]
            comparison.add_step(self.current_plan.ahead, off_seconds=seconds + gain, seconds=seconds)

    def _priming_seconds(self, rows: Ints) -> float:
        return self.costs.draft.per_position * self._proposer.backlog(rows)

    def _replan(self, load: _Load, rows: Ints) -> _CachedPlan:
        batch = self._batch
        greedy = self.labeler.greedy.acceptance(load.limits.widths)
        sampled = self.labeler.sampled.acceptance(load.limits.widths)
        acceptance = AcceptanceStats.mix([(1 - load.sampling_share, greedy), (load.sampling_share, sampled)])

        # A sequence is taken to end halfway to its limit.
        steps_left = (batch.max_lengths[rows] - batch.lengths[rows]) / 2
        payback_steps = np.minimum(steps_left, MAX_PAYBACK_STEPS).mean()
        costs = replace(self.costs, priming=self._priming_seconds(rows) / payback_steps)

        plans = candidate_plans(
            streams=load.streams,
            context=float(batch.lengths[rows].mean()),
            ceiling=load.ceiling,
            costs=costs,
            acceptance=acceptance,
            limits=load.limits,
        )
        plan = best_plan(plans, current=self.current_plan, min_gain=load.min_gain)
        self._plans[load] = _CachedPlan(plan, self._steps + self._lifetime(load, plan))
        return self._plans[load]

    def _lifetime(self, load: _Load, plan: DraftPlan) -> int:
        """The steps that a plan stands for. A new one may prove bad, and at first learning is fast."""
        previous = self._plans[load].plan if load in self._plans else NO_DRAFTS
        if plan.shape != previous.shape or plan.overlap != previous.overlap:
            return LEARNING_INTERVAL
        return min(REPLANNING_INTERVAL, max(LEARNING_INTERVAL, self._steps // 4))

    def next_probe(self, rows: Ints) -> Probe | None:
        """The probe among these `auto` rows, if one is due."""
        planned = self.current_plan.shape
        if self._clock() < self._next_probe_at:
            return None
        if planned and planned.levels == self.max_depth and planned.top_k == self.limits.top_k:
            return None
        tokens_left = self._batch.max_lengths[rows] - self._batch.lengths[rows]
        eligible = rows[tokens_left > self.max_depth]
        if not len(eligible):
            return None

        row = int(eligible[self._steps % len(eligible)])
        shape = self.limits.shapes(self.max_depth)[-1]
        seconds = (
            self.costs.wire + self.costs.draft.seconds(1, shape) + self._priming_seconds(np.array([row]))
        )
        if planned and len(rows) == 1:  # it takes the place of the usual draft
            seconds -= self.costs.wire + self.costs.draft.seconds(1, planned)
        self._next_probe_at = self._clock() + seconds / PROBE_SHARE
        return Probe(row, shape)

    def select_drafts(
        self,
        rows: Ints,
        forest: Forest,
        chains: Chains | None,
        *,
        prefill_tokens: int,
        node_budget: int,
        waited: float,
    ) -> tuple[Forest, Ints]:
        """Cut the `auto` rows' trees and chains down to the drafts that are worth verifying.

        Returns the trees, and the length of each row's chain. Rows with a fixed setting keep all of theirs.
        """
        is_auto = self._batch.modes[rows] == AUTO
        chain_lengths = np.where(is_auto, 0, chains.lengths) if chains else EMPTY
        if not is_auto.any():
            return forest, chain_lengths
        tree_sizes = np.where(is_auto, 1, forest.sizes)
        fixed_nodes = int(tree_sizes.sum() + chain_lengths.sum())

        probabilities = self._acceptance_probabilities(rows, forest)
        if chains:
            candidates = selection.tree_and_chain_candidates(forest, probabilities, is_auto, chains)
        else:
            candidates = selection.tree_candidates(forest, probabilities, is_auto)
        candidates = candidates.likeliest(node_budget - fixed_nodes)
        count = drafts_worth_verifying(
            candidates.probabilities,
            candidates.owners % len(rows),
            streams=len(rows),
            other_tokens=prefill_tokens + fixed_nodes - len(rows),
            context=self._batch.lengths[rows].sum() / len(rows),
            costs=self.costs,
            overhead=self._drafting_overhead(len(rows), waited),
            min_gain=1.0 if self.current_plan.shape else MIN_GAIN,  # a plan has shown its gain already
        )

        if not chains:  # a tree has its best nodes first, so it only loses its end
            return forest.cut(tree_sizes + np.bincount(candidates.owners[:count], minlength=len(rows))), EMPTY
        tree_sizes, chain_lengths = selection.sizes_holding(
            candidates.first(count), tree_sizes, chain_lengths
        )
        room_beside_chain = self.limits.max_nodes - chain_lengths
        tree_sizes = np.where(is_auto, np.minimum(tree_sizes, room_beside_chain), tree_sizes)
        tree_sizes, chain_lengths = selection.trim_to_budget(tree_sizes, chain_lengths, is_auto, node_budget)
        return forest.cut(tree_sizes), chain_lengths

    def _acceptance_probabilities(self, rows: Ints, forest: Forest) -> Floats:
        is_sampled = self._batch.temperatures[rows] > 0
        if_sampled = self.labeler.sampled.probabilities(forest.scores)
        if_greedy = self.labeler.greedy.probabilities(forest.scores)
        return np.where(is_sampled[forest.tree], if_sampled, if_greedy)

    def _drafting_overhead(self, trees: int, waited: float) -> float:
        """The seconds that a step spends on getting its trees: as usual where that is known, or as waited."""
        if self.current_plan.shape and not self.current_plan.overlap:
            waited = self.costs.round_trip(trees) + self.costs.draft.seconds(trees, self.current_plan.shape)
        return waited + trees * self.costs.per_tree

    def after_step(self) -> None:
        """Update what has been learnt, and renew the last plan if it is due. No pass waits for this."""
        self._steps += 1
        if self._steps % LEARNING_INTERVAL == 0:
            self.labeler.label(self.limits.widths)
            self.costs = self.tracker.current()
        if self._last_planned:
            load, rows = self._last_planned
            self._last_planned = None
            if self._steps >= self._plans[load].expires:
                self._replan(load, rows)
