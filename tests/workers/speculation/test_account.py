"""The time account's arithmetic. test_cost_curves.py has it at work in an engine."""

import pytest

from erne_workers.speculation.policy.account import (
    ALLOWANCE,
    REFRESH_WHILE_AHEAD,
    REFRESH_WHILE_CLOSE,
    TimeAccount,
    Workload,
)
from erne_workers.speculation.policy.cost_model import CostModel

COSTS = CostModel((1, 101), (0.005, 0.055))  # half a millisecond a token
FOUR_STREAMS = Workload(streams=4, context=100, other_tokens=0)
PLAIN_SECONDS = 0.013  # twice what was timed at start-up


@pytest.fixture
def account():
    account = TimeAccount(COSTS)
    for _ in range(2):
        account.measure_baseline(FOUR_STREAMS, PLAIN_SECONDS)
    return account


def run(account, steps, tokens, seconds, plain_seconds=PLAIN_SECONDS, with_drafter=False):
    """Speculates whenever it may. Returns the tokens a second, and the share of plain steps."""
    total_tokens = total_seconds = plain_steps = 0
    is_drafting = False
    for _ in range(steps):
        is_spent = account.is_spent(is_drafting)
        is_drafting = with_drafter and not is_spent
        if not is_spent and account.has_fresh_baseline(FOUR_STREAMS):
            account.settle_speculative(FOUR_STREAMS, tokens, seconds)
            total_tokens += tokens
            total_seconds += seconds
        else:
            account.settle_plain(plain_seconds, overhead_seconds=0)
            account.measure_baseline(FOUR_STREAMS, plain_seconds)
            total_tokens += 4
            total_seconds += plain_seconds
            plain_steps += 1
    return total_tokens / total_seconds, plain_steps / steps


def test_a_step_earns_what_its_tokens_take_when_measured_not_as_first_timed(account):
    assert account.settle_speculative(FOUR_STREAMS, 12, 0.02) == pytest.approx(3 * PLAIN_SECONDS - 0.02)


def test_a_prefill_is_earned_once_however_many_drafts_are_accepted(account):
    with_prefill = FOUR_STREAMS._replace(other_tokens=40)
    assert not account.has_fresh_baseline(with_prefill)
    for _ in range(2):
        account.measure_baseline(with_prefill, PLAIN_SECONDS + 0.04)
    assert account.settle_speculative(with_prefill, 12, 0.07) == pytest.approx(
        3 * PLAIN_SECONDS + 0.04 - 0.07
    )


@pytest.mark.parametrize("seconds", [0.017, 0.03, 0.1])
def test_speculation_that_loses_costs_only_the_allowance(account, seconds):
    run(account, 200, tokens=5, seconds=seconds)  # the opening credit goes
    rate, _ = run(account, 20_000, tokens=5, seconds=seconds)
    assert rate == pytest.approx(4 / PLAIN_SECONDS / ALLOWANCE, rel=0.001)


@pytest.mark.parametrize("seconds", [0.017, 0.03, 0.1])
def test_a_drafter_that_loses_costs_the_allowance_and_at_most_the_last_step_of_each_try(account, seconds):
    account.credit = 0.0
    rate, _ = run(account, 20_000, tokens=5, seconds=seconds, with_drafter=True)
    loss = 4 / PLAIN_SECONDS / rate - 1
    loss_of_a_step = seconds - 5 / 4 * PLAIN_SECONDS
    most_forgiven = loss_of_a_step / account.max_debt  # of what a try pays
    assert 0.019 < loss < 0.021 * (1 + most_forgiven)


def test_old_gains_hide_no_new_loss(account):
    run(account, 10_000, tokens=16, seconds=0.02)
    assert account.credit == account.max_credit
    run(account, 16, tokens=4, seconds=0.03)  # each loses 17 ms
    assert account.credit < 0


def test_the_baseline_is_measured_more_often_while_the_call_is_close(account):
    _, plain_share = run(account, 640, tokens=16, seconds=0.02)
    assert plain_share == 1 / REFRESH_WHILE_AHEAD
    account.credit = 0.01
    _, plain_share = run(account, 640, tokens=4, seconds=ALLOWANCE * PLAIN_SECONDS)
    assert plain_share == 1 / REFRESH_WHILE_CLOSE


def test_a_slow_spell_in_plain_steps_does_not_license_drafts_that_lose(account):
    for _ in range(100):
        account.measure_baseline(FOUR_STREAMS, 4 * PLAIN_SECONDS)
    rate, _ = run(account, 5000, tokens=5, seconds=0.02)
    assert rate > 0.96 * 4 / PLAIN_SECONDS


def test_a_search_for_copies_that_finds_none_is_paid_for(account):
    account.credit = 0.0
    account.settle_plain(0.011, overhead_seconds=0.001)
    assert account.credit == pytest.approx(ALLOWANCE * 0.010 - 0.011)


def test_a_priming_waits_for_credit_but_never_for_more_than_there_can_be(account):
    account.credit = 0.02
    assert account.covers(0.01) and not account.covers(0.05)
    account.credit = account.max_credit
    assert account.covers(60)


def test_a_priming_may_run_into_debt_and_earn_it_back(account):
    account.credit = 0.01
    for tokens, seconds in (4, 0.06), (16, 0.02), (4, 0.02):  # it primes, gains, and has a bad draft
        account.settle_speculative(FOUR_STREAMS, tokens, seconds)
        assert account.is_spent(is_drafting=False) and not account.is_spent(is_drafting=True)
    account.settle_speculative(FOUR_STREAMS, 16, 0.02)
    assert account.credit > 0


def test_primings_that_never_repay_stop_at_the_cap_on_debt(account):
    account.credit = 0.01
    account.settle_speculative(FOUR_STREAMS, 4, 1.0)
    assert account.is_spent(is_drafting=True)
    account.settle_plain(0.01, overhead_seconds=0)
    assert account.is_spent(is_drafting=False)


def test_one_long_pause_is_paid_off_in_seconds(account):
    account.settle_speculative(FOUR_STREAMS, 16, 30.0)
    _, plain_share = run(account, 1000, tokens=16, seconds=0.02)
    assert 0.4 < plain_share < 0.6


def test_a_slow_model_may_hold_more_credit():
    assert TimeAccount(CostModel((1, 2), (0.1, 0.2))).max_credit == pytest.approx(2.0)
