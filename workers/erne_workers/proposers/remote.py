"""Gets draft trees from drafters, remote or colocated.

A drafter is only a cache: any can be primed with any sequence at any time, and whatever it does costs only
speed. The work is divided like this:

- `DrafterPool` knows which drafters may be asked, and backs off from those that fail.
- `Placement` records which drafter holds each row, and what it has been sent.
- `Primer` rations the priming of rows that are new or behind.
- `Dispatcher` sends requests, waits for them, and checks the replies.
- `AheadTables` keeps the trees that were drafted ahead.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial

from erne_workers.arrays import Ints
from erne_workers.device.attention import MAX_NODES
from erne_workers.proposers.ahead import AheadTables, Hits
from erne_workers.proposers.dispatch import FIXED_TIMEOUT, Dispatcher, InFlight
from erne_workers.proposers.placement import Placement
from erne_workers.proposers.pool import DrafterPool
from erne_workers.proposers.priming import Prepared, Primer
from erne_workers.speculation.interfaces import BatchView, PendingProposal, Proposal
from erne_workers.speculation.shape import TreeShape
from erne_workers.transport.draft_messages import DraftLink


class DrafterProposer:
    """The `Proposer` for trees that come from drafters.

    links: gives the drafters that are up now.
    window: the most positions that they attend over.
    on_fallback: called whenever it backs off from a drafter.
    bulk_positions: a priming of so many or more takes a link's bulk channel.
    prefill_chunk: for siblings, which read tokens and no features. They read about so many in a step.
    funding: gives the time account's credit, as a share of its cap. Rationed primings shrink with it.
    """

    def __init__(
        self,
        batch: BatchView,
        links: Callable[[], Iterable[DraftLink]],
        window: int,
        vocab_size: int,
        on_fallback: Callable[[], None],
        clock: Callable[[], float],
        bulk_positions: float = math.inf,
        prefill_chunk: int | None = None,
        *,
        funding: Callable[[], float],
    ) -> None:
        self._links = links
        self._clock = clock
        self._pool = DrafterPool(on_fallback, clock)
        self._placement = Placement(batch, self._pool, window, reads_features=prefill_chunk is None)
        self._dispatcher = Dispatcher(
            batch, self._pool, self._placement, vocab_size, max_positions=prefill_chunk or window, clock=clock
        )
        self._primer = Primer(
            self._pool, self._placement, self._dispatcher, bulk_positions, prefill_chunk, funding
        )
        self._tables = AheadTables(batch, self._pool, self._placement, self._dispatcher)

    def refresh(self) -> bool:
        """Begin a step: notice drafters that came, went or recovered. Returns whether any may be asked."""
        joined, left = self._pool.follow(self._links())
        for peer in left:
            self._placement.release_all(peer)
        for peer in joined:
            self._dispatcher.greet(peer)

        self._primer.begin_step()
        self._tables.begin_step()
        self._dispatcher.poll()
        if self._pool.begin_step():
            self._placement.forget_assignments()
        return bool(self._pool.usable)

    def ask(
        self, rows: Ints, shape: TreeShape, wait: float | None, ahead: bool = False
    ) -> list[PendingProposal]:
        """Ask for a tree for each row. With `wait`, which is the timeout, priming is rationed.

        With `ahead`, it uses the trees that were drafted ahead, and its proposals have `draft_ahead`.
        """
        if ahead and self._tables.can_serve(rows):
            return self._ask_with_tables(rows, shape, wait)
        prepared = self._primer.prepare(rows, shape, rationed=wait is not None)
        return self._ask_drafters(prepared, shape, wait)

    def flush(self) -> None:
        """Send the background primings, and the releases that found no request to ride on."""
        self._primer.flush()
        for peer in self._pool.usable:
            if peer.released:
                self._dispatcher.send_releases(peer)

    def backlog(self, rows: Ints) -> int:
        return self._primer.backlog(rows)

    def release(self, row: int) -> None:
        self._placement.release(row)

    def _ask_drafters(
        self, prepared: Prepared, shape: TreeShape, wait: float | None
    ) -> list[PendingProposal]:
        """Send each drafter one request, for all its rows that are ready."""
        pending: list[PendingProposal] = [partial(self._collect, priming) for priming in prepared.sent]
        holders = self._placement.holders[prepared.ready_rows]
        for peer in self._pool.usable:
            peer_rows = prepared.ready_rows[holders == peer.number]
            if len(peer_rows):
                in_flight = self._dispatcher.send(peer, peer_rows, shape, wait or FIXED_TIMEOUT)
                pending.append(partial(self._collect, in_flight, prepared.rows_left_out))
        return pending

    def _collect(self, in_flight: InFlight, rows_left_out: bool = False) -> Proposal | None:
        """Wait for a request's trees. Rows that have got another sequence meanwhile are left out."""
        request = in_flight.request
        reply = self._dispatcher.collect(in_flight)
        if reply is None or request.shape is None:
            return None

        rows = in_flight.rows
        forest = reply.forest
        # `collect` has ended the epoch of any row that the drafter did not hold.
        current = self._placement.epochs[rows] == request.epochs
        if not current.all():
            rows = rows[current]
            forest = forest.select(current[reply.ends > 0])
        if not len(rows):
            return None

        positions = len(request.tokens)
        carried_a_priming = positions > len(request.epochs) * MAX_NODES
        contended = rows_left_out or carried_a_priming or self._primer.is_priming_in_background
        round_trip = self._dispatcher.round_trip(in_flight, reply)
        return Proposal(
            rows, forest, request.shape, positions, reply.seconds, round_trip, reply.costs, contended
        )

    def _ask_with_tables(self, rows: Ints, shape: TreeShape, wait: float | None) -> list[PendingProposal]:
        """Use the trees that were drafted ahead. Only if no row has one is there a round trip."""
        began = self._clock()
        all_hits, misses = self._tables.look_up(rows)
        waited = self._clock() - began

        prepared = self._primer.prepare(rows, shape, rationed=wait is not None)
        if all_hits:
            for priming in prepared.sent:
                self._dispatcher.leave_in_background(priming)
            pending = [self._pending_hits(hits, waited) for hits in all_hits]
        else:
            pending = self._ask_drafters(prepared, shape, wait)
        if not pending:
            return []

        # Every row that is ready gets a table for the next step, whether or not it has a tree in this one.
        draft_ahead = partial(self._tables.request, prepared.ready_rows, shape, wait or FIXED_TIMEOUT)
        *others, last = pending

        def last_with_draft_ahead() -> Proposal | None:
            proposal = last()
            if proposal is None:
                return None
            return proposal._replace(misses=misses, draft_ahead=draft_ahead)

        return [*others, last_with_draft_ahead]

    def _pending_hits(self, hits: Hits, waited: float) -> PendingProposal:
        """The proposal of trees that were drafted ahead. They cost the step only its wait for the table."""
        epochs = self._placement.epochs[hits.rows]

        def proposal() -> Proposal | None:
            current = self._placement.epochs[hits.rows] == epochs
            rows = hits.rows[current]
            if not len(rows):
                return None
            forest = hits.forest.select(current)
            return Proposal(rows, forest, hits.shape, 0, 0.0, waited, hits.costs, hits=len(rows))

        return proposal
