"""Whether to speculate: an account of the time that `auto` has gained or lost against `off`.

Every step earns the time that its tokens would have taken under `off`, plus a small allowance, and pays its
whole wall time. In credit, `auto` speculates. Once the account is spent, it runs just what `off` runs, and
the allowance then pays for the next try. So `auto` loses little more than the allowance, whatever the cost
model believes.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from erne_workers.arrays import Ints
from erne_workers.speculation.policy.cost_model import CostModel

ALLOWANCE = 1.02

# Credit is capped, so that old gains hide no new loss. A slow model needs more, to ride out a few bad drafts.
MAX_CREDIT_SECONDS = 0.25
MAX_CREDIT_PASSES = 20

# One step in so many is plain, to keep the baseline fresh.
REFRESH_WHILE_CLOSE = 8
REFRESH_WHILE_AHEAD = 64

_SAMPLES_AVERAGED = 4
_AGREEMENT = 1.5  # the factor within which two measurements of a plain step agree
_SHORT_CONTEXT = 256  # tokens, up to which attention hardly shows
_CONTEXT_STEP = 32  # tokens
_WORKLOADS_REMEMBERED = 1024


class Workload(NamedTuple):
    """What a step would have to do if its `auto` rows were `off`."""

    streams: int
    context: int  # the streams' mean length
    other_tokens: int  # prompt tokens, and the drafts of rows with a fixed setting

    @staticmethod
    def of(lengths: Ints, other_tokens: int) -> "Workload":
        """The workload of streams of these lengths, rounded so that most steps repeat the last."""
        context = int(lengths.sum()) // len(lengths)
        return Workload(len(lengths), context - context % _CONTEXT_STEP, other_tokens)

    @property
    def bucket(self) -> tuple[int, int, int]:
        """A key that similar workloads share: each size's order of magnitude."""
        context = self.context // _SHORT_CONTEXT
        return self.streams.bit_length(), context.bit_length(), self.other_tokens.bit_length()


@dataclass
class _Baseline:
    """How plain steps of one bucket compare with the costs that were timed at start-up.

    It counts only while its samples agree. A stall, a graph being recorded or a change in the machine's
    speed all make it start over, and so have it measured again at once.
    """

    factor: float = 0.0
    samples: int = 0
    age: int = 0  # steps of this bucket that have speculated since the last sample

    @property
    def is_confirmed(self) -> bool:
        return self.samples > 1

    def add(self, factor: float) -> None:
        agrees = self.factor / _AGREEMENT < factor < self.factor * _AGREEMENT
        self.samples = min(self.samples + 1, _SAMPLES_AVERAGED) if agrees else 1
        self.factor += (factor - self.factor) / self.samples
        self.age = 0


class TimeAccount:
    """The credit that speculation may spend, and the baseline against which it is earned.

    The baseline comes from real plain steps. `startup_costs` only scale it between workloads of one bucket.
    """

    def __init__(self, startup_costs: CostModel) -> None:
        self._plain_step = lru_cache(_WORKLOADS_REMEMBERED)(startup_costs.plain_step)
        self._baselines = defaultdict[tuple[int, int, int], _Baseline](_Baseline)
        self.max_credit = max(MAX_CREDIT_SECONDS, MAX_CREDIT_PASSES * startup_costs.seconds[0])
        # Debt is capped too: the allowance would take minutes to pay off one pause of the whole process.
        self.max_debt = self.max_credit / 2
        self.credit = self.max_credit

    @property
    def is_well_ahead(self) -> bool:
        return self.credit >= self.max_credit / 2

    @property
    def fullness(self) -> float:
        """The credit as a share of its cap. It is negative in debt."""
        return self.credit / self.max_credit

    def is_spent(self, is_drafting: bool) -> bool:
        """Whether speculation must stop.

        A priming is paid for first and repays afterwards, and stopping in between would waste it. So a
        drafter that is at work may run into debt, up to its cap. All else needs credit.
        """
        return self.credit <= (-self.max_debt if is_drafting else 0)

    def has_fresh_baseline(self, workload: Workload) -> bool:
        """If not, the next step must be plain, to measure it."""
        baseline = self._baselines[workload.bucket]
        if not baseline.is_confirmed:
            return False
        interval = REFRESH_WHILE_AHEAD if self.is_well_ahead else REFRESH_WHILE_CLOSE
        return baseline.age < interval - 1

    def covers(self, seconds: float) -> bool:
        """Whether to pay so much in advance, for a priming. Credit is capped, so none waits for more."""
        return self.is_well_ahead or self.credit >= seconds

    def measure_baseline(self, workload: Workload, seconds: float) -> None:
        """Take in the time of a plain step."""
        factor = seconds / self._plain_step(*workload)
        self._baselines[workload.bucket].add(factor)

    def settle_plain(self, seconds: float, overhead_seconds: float) -> None:
        """Book a step that drafted nothing. It is its own baseline, less such work as looking for copies."""
        self._book(earned=seconds - overhead_seconds, paid=seconds)

    def settle_speculative(self, workload: Workload, tokens: int, seconds: float) -> float:
        """Book a step that speculated, and generated so many tokens. Returns the time that it gained."""
        baseline = self._baselines[workload.bucket]
        if not baseline.is_confirmed:
            # These drafts were asked for under another workload. The step earns only the allowance.
            return self._book(earned=seconds, paid=seconds)
        baseline.age += 1

        decoding = self._plain_step(workload.streams, workload.context)
        off_seconds = decoding * tokens / workload.streams
        if workload.other_tokens:
            off_seconds += self._plain_step(*workload) - decoding
        return self._book(earned=baseline.factor * off_seconds, paid=seconds)

    def _book(self, earned: float, paid: float) -> float:
        credit = self.credit + ALLOWANCE * earned - paid
        self.credit = min(max(credit, -self.max_debt), self.max_credit)
        return earned - paid
