"""What it costs to bring a drafter up to date, in positions and steps, at the 70B's sizes."""

from concurrent.futures import Future

import numpy as np
import pytest
import torch

from erne_workers.drafter.windows import Windows
from erne_workers.proposers.pool import LATE_GRACE, MIN_BACK_OFF
from erne_workers.proposers.priming import QUEUED_POSITIONS, SHORTEST_WINDOW
from erne_workers.proposers.remote import DrafterProposer
from erne_workers.speculation.forest import Forest
from erne_workers.speculation.shape import TreeShape
from erne_workers.transport.draft_messages import DraftReply

WINDOW = 2048
BULK = 341  # positions of 12 KiB, which are 4 MiB
STEP = 1 / 32  # seconds
SHAPE = TreeShape(4, 3, 1)


class BatchView:
    def __init__(self, rows):
        self.lengths = np.full(rows, 4000)
        self.sequence_ids = np.arange(rows)
        self.tokens = np.zeros((rows, 8000), int)
        self.temperatures = np.zeros(rows)

    def noise_keys(self, rows, levels):
        return np.zeros((levels, len(rows)), int)

    def features(self, rows, positions):
        return torch.empty(len(rows), 0)


class Link:
    """A drafter's real bookkeeping. While it is stalled, requests pile up."""

    def __init__(self, name="drafter"):
        self.name = name
        self.windows = Windows(128, WINDOW)
        self.stalled = False
        self.pending = []
        self.messages = []  # the positions in each request on the step channel
        self.primings = []  # the positions that each epoch began with
        self.waits = []  # the timeouts of the waits for trees

    def submit(self, request):
        self.messages.append(len(request.tokens))
        return self.prime(request)

    def prime(self, request):
        self.primings += request.counts[request.primes > 0].tolist()
        reply = Future()
        self.pending.append((request, reply))

        def result_without_waiting(timeout=0):
            if request.shape:
                self.waits.append(timeout)
            return Future.result(reply, 0)

        reply.result = result_without_waiting
        if not self.stalled:
            self.resume()
        return reply

    def resume(self):
        for request, reply in self.pending:
            for epoch in request.released.tolist():
                self.windows.release(request.verifier, epoch)
            held = self.windows.extend(request) >= 0
            forest = Forest.roots(np.zeros(held.sum() if request.shape else 0, int))
            reply.set_result(DraftReply(request.epochs, (request.starts + request.counts) * held, forest))
        self.pending = []
        self.stalled = False


class Verifier:
    """A proposer in a made-up step loop, where every tree gains two tokens."""

    def __init__(self, rows, *links, bulk=BULK):
        self.batch = BatchView(rows)
        self.rows = np.arange(rows)
        self.links = list(links)
        self.now = 0.0
        self.fallbacks = []
        self.funding = 1.0
        self.proposer = DrafterProposer(
            self.batch,
            links=lambda: self.links,
            window=WINDOW,
            vocab_size=8,
            on_fallback=lambda: self.fallbacks.append(1),
            clock=lambda: self.now,
            bulk_positions=bulk,
            funding=lambda: self.funding,
        )

    def step(self, wait=0.1, parts=1):
        """How many rows got a tree."""
        asked = np.array_split(self.rows, parts) if self.proposer.refresh() else []
        pending = [collect for rows in asked for collect in self.proposer.ask(rows, SHAPE, wait)]
        results = [collect() for collect in pending]
        self.proposals = [proposal for proposal in results if proposal]
        self.proposer.flush()
        self.batch.lengths += 1
        for proposal in self.proposals:
            self.batch.lengths[proposal.rows] += 2
        self.now += STEP
        return sum(len(proposal.rows) for proposal in self.proposals)

    def steps_until_all_draft(self):
        return next(count for count in range(1, 500) if self.step() == len(self.rows))


def settled(rows, *links, **options):
    """A verifier all of whose rows are being drafted for, with its links' records cleared."""
    verifier = Verifier(rows, *links, **options)
    verifier.steps_until_all_draft()
    for link in links:
        link.primings.clear()
        link.messages.clear()
    return verifier


@pytest.mark.parametrize(("rows", "positions"), [(1, WINDOW), (8, WINDOW), (32, 512), (128, SHORTEST_WINDOW)])
def test_the_more_rows_wait_for_a_new_drafter_the_shorter_their_windows(rows, positions):
    verifier = settled(rows, Link())
    new = Link("new")
    verifier.links[:] = [new]
    verifier.proposer.refresh()
    assert verifier.proposer.backlog(verifier.rows) == rows * positions
    assert verifier.steps_until_all_draft() <= 64 and new.primings == [positions] * rows
    assert max(new.messages) <= 3 * rows + 2 * BULK and not verifier.fallbacks


@pytest.mark.parametrize(
    ("rows", "funding", "positions"), [(1, 0.5, 1024), (1, 0.0, 128), (32, 0.25, 128), (128, -0.5, 16)]
)
def test_the_less_credit_the_account_has_the_shorter_the_windows(rows, funding, positions):
    link = Link()
    verifier = Verifier(rows, link)
    verifier.funding = funding
    assert verifier.steps_until_all_draft() <= 16 and link.primings == [positions] * rows


def test_a_row_that_comes_after_the_rush_gets_a_whole_window():
    link = Link()
    verifier = settled(128, link)
    verifier.proposer.release(5)
    assert verifier.steps_until_all_draft() == 2 and link.primings == [WINDOW]


def test_a_fixed_setting_always_gets_whole_windows():
    link = Link()
    verifier = Verifier(32, link)
    verifier.funding = 0.0
    assert verifier.step(wait=None) == 32 and link.primings == [WINDOW] * 32


def test_rows_that_move_to_an_added_drafter_keep_whole_windows_and_are_about_half():
    verifier = settled(128, Link())
    added = Link("added")
    verifier.links.append(added)
    assert verifier.step() >= 126 and verifier.steps_until_all_draft() < 64
    assert set(added.primings) == {WINDOW} and 52 <= len(added.primings) <= 76


def test_steps_that_leave_rows_out_are_not_taken_for_usual_ones():
    verifier = Verifier(128, Link())
    contended = []
    while verifier.step() < 128:
        contended += [proposal.contended for proposal in verifier.proposals]
    assert len(contended) > 10 and all(contended) and not verifier.proposals[0].contended


@pytest.mark.parametrize("bulk", [BULK, 1])
def test_a_late_drafter_keeps_its_rows_and_catches_up_in_small_messages(bulk):
    link = Link()
    verifier = settled(128, link, bulk=bulk)
    link.stalled = True
    assert not any(verifier.step() for _ in range(40))
    link.resume()
    assert verifier.steps_until_all_draft() <= (24 if bulk > 1 else 128)
    assert not link.primings and max(link.messages) <= 4 * 128 + 2 * BULK and len(verifier.fallbacks) == 1


@pytest.mark.parametrize(("stalled_steps", "wait"), [(8, 2 * 8 * STEP), (60, 1.0)])
def test_a_drafter_that_was_late_is_given_longer_for_a_while(stalled_steps, wait):
    link = Link()
    verifier = settled(4, link)
    link.stalled = True
    for _ in range(stalled_steps):
        verifier.step()
    link.resume()
    verifier.steps_until_all_draft()
    assert max(link.waits) == pytest.approx(wait)
    for _ in range(30):
        link.waits.clear()
        verifier.step()
    assert max(link.waits) == pytest.approx(0.1)


def test_requests_that_are_late_together_cause_one_back_off():
    link = Link()
    verifier = settled(32, link)
    link.stalled = True
    assert verifier.step(parts=4) == 0
    link.resume()
    assert verifier.steps_until_all_draft() == MIN_BACK_OFF / STEP and len(verifier.fallbacks) == 1


def test_rows_far_behind_are_primed_anew_with_short_windows():
    link = Link()
    verifier = settled(128, link)
    verifier.batch.lengths += 1500
    verifier.steps_until_all_draft()
    assert link.primings == [SHORTEST_WINDOW] * 128 and len(link.windows) == 128


def test_a_late_drafter_that_turns_out_to_have_lost_its_rows_is_primed_again():
    link = Link()
    verifier = settled(4, link)
    link.stalled = True
    verifier.step()
    link.windows = Windows(128, WINDOW)
    link.resume()
    verifier.steps_until_all_draft()
    assert link.primings == [WINDOW] * 4


def test_rows_wait_a_while_for_a_late_drafter_before_they_move():
    late = Link("late")
    other = Link("other")
    verifier = settled(64, late, other)
    stranded = len(late.windows)
    late.stalled = True
    assert {verifier.step() for _ in range(int(LATE_GRACE / STEP))} == {64 - stranded} and not other.primings
    verifier.steps_until_all_draft()
    assert len(other.primings) == stranded and sum(other.primings) <= QUEUED_POSITIONS
