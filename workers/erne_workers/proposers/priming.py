"""Brings drafters up to date with rows that are new, far behind, or on the wrong drafter.

Priming competes with drafting for the wire and for the drafter. So under `auto` it is rationed: a step sends
only so many positions, a large priming goes on in the background, and when many rows wait, each gets a
shorter window. A row decodes plainly until its turn has come. A fixed setting waits for everything.

The windows also shrink with the time account's credit. Whole ones for a large batch can cost more than the
account ever holds, and then every try would be given up half done. A few positions give most of the gain.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from erne_workers.arrays import Ints, Mask
from erne_workers.device.attention import MAX_NODES
from erne_workers.proposers.dispatch import FIXED_TIMEOUT, Dispatcher, InFlight
from erne_workers.proposers.placement import Placement
from erne_workers.proposers.pool import DrafterPool, Peer
from erne_workers.speculation.shape import TreeShape

STEP_POSITIONS = 4096  # about so many are sent in a step, or are on their way in the background
QUEUED_POSITIONS = 16384  # the rows that wait to be primed share so many
SHORTEST_WINDOW = 256  # but each gets at least so many. A short window grows with its sequence
LEAST_FUNDING = 1 / 16  # of that, with no credit in the time account
BACKGROUND_TIMEOUT = 5.0  # seconds


class Prepared(NamedTuple):
    """How far `Primer.prepare` got with some rows."""

    ready_rows: Ints  # their unsent positions can ride on the step's request to their holders
    sent: list[InFlight]  # requests for single rows, which the step should collect
    rows_left_out: bool  # whether some rows are not ready


class Primer:
    """Decides, in each step, which rows are primed or catch up, with how much, and by which channel.

    bulk_positions: a priming of so many or more takes the link's bulk channel.
    prefill_chunk: for a sibling, which needs every token. It reads about so many in a step.
    funding: gives the time account's credit, as a share of its cap.
    """

    def __init__(
        self,
        pool: DrafterPool,
        placement: Placement,
        dispatcher: Dispatcher,
        bulk_positions: float,
        prefill_chunk: int | None,
        funding: Callable[[], float],
    ) -> None:
        self._pool = pool
        self._placement = placement
        self._dispatcher = dispatcher
        self._bulk_positions = bulk_positions
        self._prefill_chunk = prefill_chunk
        self._funding = funding
        # A row with no more unsent positions than one step can add is up to date.
        self._ordinary_positions = min(MAX_NODES, placement.window, prefill_chunk or placement.window)

        self._background: dict[int, InFlight] = {}  # by row
        self._deferred: list[tuple[int, Peer]] = []  # background primings that wait for `flush`
        # The positions that this step may still send: in all, and by the step channel.
        self._budget = 0.0
        self._step_channel_budget = 0.0

    @property
    def is_priming_in_background(self) -> bool:
        return bool(self._background)

    def begin_step(self) -> None:
        """Collect the background primings that have ended, and renew the budgets."""
        self._budget = self._prefill_chunk or STEP_POSITIONS
        self._step_channel_budget = self._bulk_positions
        for row, in_flight in list(self._background.items()):
            if self._dispatcher.is_due(in_flight):
                del self._background[row]
                self._dispatcher.collect(in_flight)
            else:
                self._budget -= len(in_flight.request.tokens)

    def flush(self) -> None:
        """Send the background primings. That takes time, so it waits until the step's pass is under way."""
        for row, peer in self._deferred:
            if self._placement.holders[row] == peer.number:
                rows = np.array([row])
                self._background[row] = self._dispatcher.send(peer, rows, None, BACKGROUND_TIMEOUT, bulk=True)
        self._deferred.clear()

    def backlog(self, rows: Ints) -> int:
        """The positions that drafters must be sent before they can draft for all these rows."""
        unsent = self._placement.unsent(rows)
        waiting = unsent > self._ordinary_positions
        limits = np.minimum(self._placement.priming_limits[rows], self._fair_share(waiting))
        return int(np.minimum(unsent, limits).sum())

    def prepare(self, rows: Ints, shape: TreeShape, rationed: bool) -> Prepared:
        """Get as many of the rows ready for a draft as this step allows."""
        unsent = self._placement.unsent(rows)
        ready = self._up_to_date(rows, unsent, shape, rationed)
        if ready.all() and not self._background:
            return Prepared(rows, [], rows_left_out=False)

        self._share_out_windows(rows, unsent, rationed)
        sent: list[InFlight] = []
        for index, row in enumerate(rows.tolist()):
            if row in self._background:
                ready[index] = False
            elif not ready[index]:
                ready[index] = self._catch_up(row, shape, rationed, sent)
        return Prepared(rows[ready], sent, rows_left_out=not ready.all())

    def _up_to_date(self, rows: Ints, unsent: Ints, shape: TreeShape, rationed: bool) -> Mask:
        """Which rows are on the right drafter, and lack so little that it needs no budget."""
        placed = self._placement.on_assigned_drafter(rows)
        near: Mask = placed & (unsent > 0) & (unsent <= self._ordinary_positions)
        # After a back-off every row is a little behind, and together that is too much for one message.
        last_step_positions = shape.levels + 1
        if rationed and unsent[near].sum() > len(rows) * last_step_positions + self._bulk_positions:
            return near & (unsent <= last_step_positions)
        return near

    def _fair_share(self, waiting: Mask) -> int:
        """The most positions that a priming may have while these rows wait for theirs."""
        if self._prefill_chunk:  # a sibling has no use for a part of a sequence
            return self._placement.window
        share = max(SHORTEST_WINDOW, QUEUED_POSITIONS // max(1, int(waiting.sum())))
        fully_funded = min(share, self._placement.window)
        return math.ceil(fully_funded * max(LEAST_FUNDING, self._funding()))

    def _share_out_windows(self, rows: Ints, unsent: Ints, rationed: bool) -> None:
        """Limit the primings of the rows that wait. A limit stays as the queue drains, to bound the sum."""
        placement = self._placement
        has_holder = np.isin(placement.holders[rows], [peer.number for peer in self._pool.assignable])
        waiting = (unsent > self._ordinary_positions) | ~has_holder
        shares = np.minimum(placement.priming_limits[rows], self._fair_share(waiting))
        placement.priming_limits[rows] = np.where(rationed & waiting, shares, placement.window)

    def _catch_up(self, row: int, shape: TreeShape, rationed: bool, sent: list[InFlight]) -> bool:
        """Begin to bring a row up to date. Returns whether it is ready for the step's request."""
        placement = self._placement
        peer = placement.assigned_peer(row)
        rows = np.array([row])
        end = int(placement.ends(rows)[0])
        unsent = end - placement.sent_ends[row]
        limit = placement.priming_limits[row]

        holder_is_usable = any(usable.number == placement.holders[row] for usable in self._pool.usable)
        can_go_on = bool(holder_is_usable and 0 < unsent <= limit)
        keeps_epoch = can_go_on and placement.holders[row] == peer.number
        positions = unsent if keeps_epoch else min(end, limit)
        is_ordinary = keeps_epoch and positions <= self._ordinary_positions
        bulk = positions >= self._bulk_positions and not is_ordinary

        if peer not in self._pool.usable or not self._may_send(bulk, rationed):
            # A row that has only to move goes on drafting where it is, until its turn comes.
            return bool(can_go_on and not keeps_epoch and unsent <= self._ordinary_positions)

        if not keeps_epoch:
            placement.begin_epoch(row, peer, start=end - positions)
        placement.priming_limits[row] = placement.window
        self._budget -= positions

        if self._prefill_chunk and positions > self._prefill_chunk:
            sent.append(self._dispatcher.send(peer, rows, None, FIXED_TIMEOUT))  # one chunk
            return False
        if not bulk:
            self._step_channel_budget -= positions
            return True
        if rationed:
            self._deferred.append((row, peer))
        else:
            sent.append(self._dispatcher.send(peer, rows, shape, FIXED_TIMEOUT, bulk=True))
        return False

    def _may_send(self, bulk: bool, rationed: bool) -> bool:
        """Whether the step's budgets allow one more priming. The last one may overdraw them."""
        if not rationed and not self._prefill_chunk:
            return True
        return self._budget > 0 and (bulk or self._step_channel_budget > 0)
