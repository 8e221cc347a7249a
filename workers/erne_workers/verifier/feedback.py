"""What follows from a finished step: its entry in the time account, the metrics' totals, and its costs."""

from erne_workers.speculation.policy.cost_tracker import CostTracker
from erne_workers.speculation.speculator import Speculator
from erne_workers.transport.stats import Stats
from erne_workers.verifier.step import Step

# Only small work is recorded size by size, so from these sizes on all count as one.
_LARGE_DRAFT_BATCH = 9  # sequences
_LARGE_PASS = 81  # tokens


def settle(step: Step, seconds: float, speculator: Speculator) -> None:
    """Book a step in the time account. The next step's decision needs this, so it cannot be put off."""
    drafts = step.drafts
    account = speculator.controller.account
    if drafts.workload is None:
        return
    if not drafts.auto_speculated:
        account.settle_plain(seconds, speculator.overhead_seconds)
        account.measure_baseline(drafts.workload, seconds - speculator.overhead_seconds)
        return

    tokens = len(drafts.rows) + step.auto_drafts_accepted
    only_probed = bool(drafts.probes) and not drafts.proposals
    speculator.controller.settle(drafts.workload, tokens, seconds, only_probed=only_probed)


def count(step: Step, stats: Stats) -> None:
    """Add a step to the verifier's totals."""
    stats.steps += 1
    stats.prefill_tokens += step.scheduled.prefill_tokens + len(step.scheduled.starting)
    stats.count_trees(step.forest.sizes, step.paths.accepted)
    _count_grafts(step, stats)

    stats.seconds["verify"] += step.verified_at - step.began
    stats.seconds["sample"] += step.sampled_at - step.verified_at
    for proposal in step.drafts.proposals + step.drafts.probes:
        stats.seconds["draft"] += proposal.seconds
        stats.seconds["wire"] += max(0.0, proposal.round_trip - proposal.seconds)
        stats.draft_ahead["hit"] += proposal.hits
        stats.draft_ahead["miss"] += proposal.misses


def _count_grafts(step: Step, stats: Stats) -> None:
    """Credit the accepted nodes that came from chains to their sources."""
    grafts = step.drafts.grafts
    if grafts is None:
        return
    nodes = step.paths.nodes
    nodes = nodes[nodes < len(step.drafts.forest)]  # the others are the roots of starting rows
    trees = step.forest.tree[nodes]
    is_grafted = step.forest.index[nodes] >= grafts.first_nodes[trees]
    stats.credit_sources(grafts.sources[trees[is_grafted]])


def learn_costs(step: Step, seconds: float, tracker: CostTracker) -> None:
    """Fit the cost model to a step. Unlike the time account, it learns only from ordinary ones."""
    proposals = step.drafts.proposals + step.drafts.probes
    draft_sizes = [(min(len(proposal.rows), _LARGE_DRAFT_BATCH), proposal.shape) for proposal in proposals]
    if tracker.is_first_run(min(len(step.forest), _LARGE_PASS), *draft_sizes):
        return
    for proposal in proposals:
        if not proposal.hits:  # those were drafted during the last pass
            tracker.observe_proposal(proposal)
    if step.scheduled.chunks or step.scheduled.starting:
        return

    sequences = len(step.rows)
    pass_seconds = step.verified_at - step.began
    context = int(step.cached.sum()) / sequences
    tracker.observe_pass(len(step.forest), sequences, context, pass_seconds)

    longest_round_trip = max((proposal.round_trip for proposal in proposals), default=0.0)
    drafting_seconds = min(step.drafts.waited, longest_round_trip)
    trees = sum(len(proposal.rows) for proposal in proposals)
    tracker.observe_host(sequences, trees, seconds - pass_seconds - drafting_seconds)
