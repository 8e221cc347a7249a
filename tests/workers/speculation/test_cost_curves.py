"""`auto` against every fixed setting, on processors unlike this one.

This is a simulation: the real engine runs on the rehearsal's device, and only that device's work takes time.
"""

import math
import random
from dataclasses import dataclass, field, replace

import pytest
import torch

from erne_workers.assembly import build_engine
from erne_workers.config import EngineConfig
from erne_workers.device.graphs import Graphs
from erne_workers.device.group import RankGroup
from erne_workers.drafter import drafter
from erne_workers.request import Request
from erne_workers.selftest.graph_checks import SMALL, SMALL_HEAD
from erne_workers.simulation import device
from erne_workers.simulation.roofline import Roofline
from erne_workers.speculation.policy.account import ALLOWANCE
from erne_workers.verifier import engine, measure, step

SETTINGS = "off", "chain:1", "chain:3", "tree:8", "tree:32"
CURVES = {  # milliseconds for a pass of so many tokens
    "flat": lambda tokens: 10 + tokens / 200,
    "stepped": lambda tokens: 4 + 6 * math.ceil(tokens / 16),
    "steep": lambda tokens: 2 + 2 * tokens,
    "bent": lambda tokens: max(12, 1.2 * tokens),
}


class Time:
    now = 0.0

    def sleep(self, seconds):
        self.now += seconds

    def monotonic(self):
        return self.now

    perf_counter = monotonic


@dataclass(frozen=True)
class Machine(Roofline):
    curve: object = None
    noise: float = 0.0
    random: object = None
    delays: list = field(default_factory=list)  # that the noise added
    recorded: set | None = None  # if given, the first pass of each size takes twice as long, as on a CPU
    per_position: float = 1e-5  # seconds that the drafter takes to read one

    weight_bytes = 1 << 40  # so its cache is next to free to read

    def verify(self, tokens, logits, *_):
        seconds = self.curve(tokens) / 1000
        if self.recorded is not None and tokens == logits <= 64 and tokens not in self.recorded:
            self.recorded.add(tokens)
            seconds *= 2
        stall = 1 + 20 * self.noise * (self.random.random() < 0.02)
        self.delays.append(seconds * (stall * self.random.lognormvariate(0, self.noise) - 1))
        return seconds + self.delays[-1]

    def absorb(self, slots):
        return self.per_position * slots

    def expand(self, sequences, entries, shape):
        return 4e-4 * shape.levels + 2e-5 * sequences * (1 + (shape.levels - 1) * shape.top_k)


class Simulation:
    def __init__(
        self,
        monkeypatch,
        curve,
        noise=0.0,
        accuracy=0.55,
        copies=False,
        head=SMALL_HEAD,
        **machine,
    ):
        self.time, self.tokens = Time(), 0
        for module in (device, drafter, engine, measure, step):
            monkeypatch.setattr(module, "time", self.time)
        monkeypatch.setattr(device.PacedBackend, "wait", lambda own: self.wait(own.kernels))
        monkeypatch.setattr(device, "_TREES", 1024)
        monkeypatch.setattr(Graphs, "pads", False)
        monkeypatch.setattr(Graphs, "token_counts", ())
        clock = device.Clock(Machine(SMALL, head, 1, curve, noise, random.Random(0), **machine))
        self.delays = clock.roofline.delays
        backend = device.PacedBackend(torch.device("cpu"), torch.float32, clock)
        own = drafter.Drafter(device.PacedExpander(backend, 48, accuracy, []), 512)
        own.measure_costs()
        config = EngineConfig(max_sequences=48, copy_drafts=copies).with_sizes(SMALL, head)
        runner, self.link = (
            device.PacedRunner(backend, RankGroup(), 2000, 48, 512, 2000),
            drafter.LocalLink(own),
        )
        self.engine = build_engine(config, runner, lambda: [self.link], clock=self.time.monotonic)
        self.engine.reporter.send = self.count

    def wait(self, clock):
        self.time.now = max(self.time.now, clock.free_at)

    def count(self, events):
        self.tokens += sum(len(event.tokens) for event in events)

    def rate(self, speculation, streams, steps, prompt_length=2):
        for name in list(self.engine.sequences):
            self.engine.cancel(name)
        return self.go_on(speculation, streams, steps, prompt_length)

    def go_on(self, speculation, streams, steps, prompt_length):
        prompt = device.TEXT[:prompt_length].tolist()
        began, self.tokens, self.delays[:] = self.time.now, 0, []
        for _ in range(steps):
            for name in {*map(str, range(streams))} - self.engine.sequences.keys():
                self.engine.add(Request(name, prompt, 500, speculation=speculation))
            self.engine.step()
        return self.tokens / (self.time.now - began - sum(self.delays))

    def seconds_for_rounds(self, speculation, streams, rounds):
        """As a benchmark runs them: prompts and answers of uneven lengths, and a batch that drains."""
        rng = random.Random(streams)
        began = self.time.now
        for _ in range(rounds):
            waiting = []
            for number in range(2 * streams):
                name = f"{self.time.now} {number}"
                prompt = device.TEXT[: rng.randint(20, 120)].tolist()
                waiting.append(
                    Request(name, prompt, rng.randint(30, 110), speculation=speculation, cache_salt=name)
                )
            while waiting or self.engine.sequences:
                while waiting and len(self.engine.sequences) < streams:
                    self.engine.add(waiting.pop())
                self.engine.step()
            self.engine.step()
        return self.time.now - began


@pytest.mark.parametrize(("curve", "noise"), [*((name, 0.0) for name in CURVES), ("bent", 0.2)])
def test_auto_keeps_up_with_the_best_fixed_setting(monkeypatch, curve, noise):
    """It starts cold, and meets one load after another. It sees the noise, but is not charged for it."""
    steps, quiet = {1: 500, 4: 250, 16: 200, 48: 150}, Simulation(monkeypatch, CURVES[curve])
    fixed = {n: max(quiet.rate(setting, n, 400 // n + 40) for setting in SETTINGS) for n in steps}
    simulation = Simulation(monkeypatch, CURVES[curve], noise)
    ratios = {n: simulation.rate("auto", n, count) / fixed[n] for n, count in steps.items()}
    assert min(ratios.values()) > 0.95, ratios


@pytest.mark.parametrize(
    ("curve", "accuracy", "per_position"),
    [("bent", 0.55, 1e-5), ("steep", 0.55, 2e-4), ("stepped", 0.02, 2e-4)],
    ids=["a good head", "dear tokens and dear priming", "a useless head"],
)
def test_auto_stays_close_to_off_in_whole_rounds(monkeypatch, curve, accuracy, per_position):
    """Probes, priming, copies, prefills, first passes and a draining batch are all charged."""
    text = device.TEXT.copy()
    text[130:160] = text[30:60]  # only the sequences that get so far have something to copy
    monkeypatch.setattr(device, "TEXT", text)
    rounds = {16: 2, 1: 10, 4: 4}

    def seconds(speculation):
        options = {"accuracy": accuracy, "copies": True, "recorded": set(), "per_position": per_position}
        simulation = Simulation(monkeypatch, CURVES[curve], **options)
        cold = simulation.seconds_for_rounds(speculation, 16, 1)
        warm = {n: simulation.seconds_for_rounds(speculation, n, count) for n, count in rounds.items()}
        return cold, warm, simulation.engine

    cold_off, off, _ = seconds("off")
    cold_auto, auto, engine = seconds("auto")
    stats = engine.stats
    # What it takes to learn a machine and a head comes out of the opening credit, and may leave a debt.
    account = engine.controller.account
    assert cold_auto < ALLOWANCE * cold_off + account.max_credit + account.max_debt
    ratios = {streams: off[streams] / auto[streams] for streams in rounds}
    assert min(ratios.values()) >= 0.98, ratios
    assert stats.drafted and stats.prefill_tokens > 5000
    assert curve == "steep" or stats.accepted_by_source["copy"] > 100


def test_a_small_gain_is_taken_under_steady_load_and_not_in_a_burst(monkeypatch):
    simulation = Simulation(monkeypatch, lambda tokens: 10 + 1.9 * tokens)
    plain = simulation.rate("off", 4, 100)
    simulation.rate("auto", 4, 600)
    assert 1.05 < simulation.rate("auto", 4, 300) / plain < 1.2
    assert simulation.engine.controller.current_plan.shape

    for name in list(simulation.engine.sequences):
        simulation.engine.cancel(name)
    simulation.engine.step()
    assert simulation.rate("auto", 4, 100) / plain == pytest.approx(1, abs=0.02)
    assert not simulation.engine.controller.current_plan.shape


def test_off_asks_nothing_of_any_source(monkeypatch):
    simulation = Simulation(monkeypatch, CURVES["flat"], copies=True)
    speculator = simulation.engine.speculator
    calls = []
    for source in speculator._chain_proposers:
        source.propose = lambda *_: calls.append("chains")
    speculator.tree_proposer.ask = lambda *_, **__: calls.append("trees") or []
    simulation.rate("off", 4, 50)
    assert not calls

    simulation.engine.controller.account.credit = -0.1
    simulation.rate("auto", 4, 50)
    assert not calls
    simulation.engine.controller.account.credit = 0.2
    simulation.rate("auto", 4, 50)
    assert set(calls) == {"chains", "trees"}


def test_copies_that_lose_cannot_keep_the_account_from_saving_for_a_priming(monkeypatch):
    simulation = Simulation(monkeypatch, CURVES["flat"], copies=True)
    plain = simulation.rate("off", 16, 50)
    copies, _ = simulation.engine.speculator._chain_proposers
    copies.propose = lambda *_: simulation.time.sleep(0.001)  # five times the allowance, for nothing
    simulation.engine.controller.account.credit = -0.02
    assert simulation.rate("auto", 16, 800) > 1.1 * plain


def test_a_plan_that_keeps_losing_is_dropped_and_later_tried_again(monkeypatch):
    """Here drafting costs what the policy's model cannot learn, and then stops doing so."""
    simulation = Simulation(monkeypatch, CURVES["flat"])
    plain, submit, controller = (
        simulation.rate("off", 4, 200),
        simulation.link.submit,
        simulation.engine.controller,
    )
    controller.tracker.current = lambda: controller.costs
    simulation.link.submit = lambda request: simulation.time.sleep(0.03) or submit(request)
    assert simulation.rate("auto", 4, 30) < 0.8 * plain
    simulation.rate("auto", 4, 200)
    assert simulation.rate("auto", 4, 600) > 0.96 * plain
    simulation.link.submit = submit
    simulation.rate("auto", 4, 1500)
    assert simulation.rate("auto", 4, 200) > 1.5 * plain


@pytest.mark.parametrize("opening_credit", [0.25, 0.02])
def test_drafting_starts_where_whole_windows_cost_more_than_the_account_can_hold(monkeypatch, opening_credit):
    """Sending features takes the host's time, which the drafter's own costs leave out."""
    simulation = Simulation(monkeypatch, CURVES["flat"], head=replace(SMALL_HEAD, window=512))
    plain = simulation.rate("off", 32, 100, prompt_length=320)
    submit = simulation.link.submit
    controller = simulation.engine.controller

    def submit_slowly(request):
        primed_positions = request.counts[request.primes > 0].sum()
        simulation.time.sleep(5e-5 * primed_positions)  # 0.5 s for all the prompts
        return submit(request)

    simulation.link.submit = submit_slowly
    controller.ceiling = 0
    simulation.rate("auto", 32, 20, prompt_length=320)
    controller.ceiling = controller.limits.max_depth
    controller.account.credit = opening_credit
    simulation.go_on("auto", 32, 20, prompt_length=320)
    assert simulation.go_on("auto", 32, 30, prompt_length=320) > 1.3 * plain
