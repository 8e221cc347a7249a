"""Small engines, and drafters that misbehave or know the future."""

import random
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from erne_workers.assembly import build_engine, build_runner, local_engine, target_backend
from erne_workers.config import EngineConfig
from erne_workers.device.group import RankGroup
from erne_workers.request import Request, Sampling
from erne_workers.speculation.forest import Forest
from erne_workers.speculation.policy.account import TimeAccount
from erne_workers.speculation.policy.cost_model import CostModel
from erne_workers.transport.draft_messages import DraftReply, DraftRequest

ROOT = Path(__file__).parents[2]
TINY = ROOT / "tests" / "data" / "tiny"
VOCAB = 128
FREE_NODES = CostModel(
    (1, 1024), (0.01, 0.011), max_step_tokens=1024
)  # so that `auto` drafts whenever it can


def tiny_config(head="eagle3", model=TINY / "target", **settings):
    head = "none" if head is None else str(TINY / head)
    defaults = {"device": "cpu", "dtype": "float32", "threads": 1, "kv_tokens": 4096, "max_model_len": 256}
    return EngineConfig(str(model), head, **defaults | {"copy_drafts": False} | settings)


def with_taps(config):
    """For a model of four layers, which the tiny heads' own taps do not fit."""
    return replace(config, head_overrides=replace(config.head_overrides, taps=(1, 2, 3)))


def tiny_engine(head="eagle3", **settings):
    return fixed_costs(local_engine(tiny_config(head, **settings), CostModel()), FREE_NODES)


def engine_with(links, config=None, costs=FREE_NODES, **options):
    config = config or tiny_config()
    runner = build_runner(config, target_backend(config), RankGroup())
    return fixed_costs(build_engine(config, runner, lambda: links, costs=CostModel(), **options), costs)


class OpenAccount(TimeAccount):
    """Always in credit, and never in need of a plain step."""

    def has_fresh_baseline(self, workload):
        return True

    def _book(self, earned, paid):
        return 0.0


def fixed_costs(engine, costs):
    """Real times then change nothing that the engine decides."""
    controller = engine.controller
    controller.costs = costs
    controller.tracker.current = lambda: costs
    controller.account = OpenAccount(costs)
    return engine


def random_prompt(seed, length):
    rng = random.Random(seed)
    return [rng.randrange(4, VOCAB) for _ in range(length)]


def mixed_requests(count=6, max_tokens=24, **fields):
    """Greedy and seeded, with prompts that end on both sides of a page edge."""
    lengths = (1, 15, 16, 17, 40, 33)
    return [
        Request(
            str(n), random_prompt(n, lengths[n % 6]), max_tokens, Sampling(0.8 * (n % 2), seed=n), **fields
        )
        for n in range(count)
    ]


def with_speculation(requests, speculation):
    return [replace(request, speculation=speculation) for request in requests]


def tokens_of(events):
    return {name: [token for event in own for token in event.tokens] for name, own in events.items()}


def accepted_length(events):
    every = [event for own in events.values() for event in own]
    return 1 + sum(sum(event.accepted) for event in every) / sum(event.steps for event in every)


def step(engine):
    """The events of one step."""
    events = []
    engine.reporter.send = events.extend
    engine.step()
    engine.reporter.sweep()
    return events


class Tree(NamedTuple):
    tokens: list
    parents: list
    scores: list

    def path(self, node):
        return [*self.path(self.parents[node]), self.tokens[node]] if node else []


def trees_of(forest):
    parts = (np.split(part, forest.starts[1:]) for part in (forest.tokens, forest.parents, forest.scores))
    return [Tree(*(part.tolist() for part in tree)) for tree in zip(*parts)][: len(forest.sizes)]


def forest_of(trees):
    return Forest.join([Forest.roots(np.empty(0, int)), *(Forest.of_tree(*tree) for tree in trees)])


def leaf_paths(tree):
    return sorted(tree.path(node) for node in range(len(tree.tokens)) if node not in tree.parents)


def drafts_of(engine, requests):
    """Every tree that the engine verifies, by request and position."""
    seen, propose, batch = {}, engine.speculator.collect, engine.batch

    def watching(*args):
        trees = propose(*args)
        for row, tree in zip(trees.rows, trees_of(trees.forest)):
            seen[batch.sequences[row].request.id, int(batch.lengths[row])] = leaf_paths(tree)
        return trees

    engine.speculator.collect = watching
    engine.generate(requests)
    engine.speculator.collect = propose
    return seen


def greedy_request(tokens, features, shape, start=0, primes=True, verifier=""):
    """More slots for one sequence."""
    fields = [np.array([value]) for value in (1, start, len(tokens), int(primes), 0.0)]
    return DraftRequest(
        verifier, shape, *fields, np.zeros((shape.levels, 1), int), np.array(tokens), features
    )


def answered(reply):
    future = Future()
    future.set_result(reply)
    return future


class Prophet:
    """Drafts the true continuation among decoys. Unlike a random head's, its deep paths are accepted."""

    def __init__(self, requests=(), outputs=None, name="prophet", vocab=VOCAB):
        self.name, self.vocab, self.honest = name, vocab, True
        self.texts = [request.prompt + outputs[request.id] for request in requests]
        self.held, self.requests, self.primings = {}, [], []
        self._rng = random.Random(0)

    def prime(self, request):
        self.primings.append(request)
        return self.submit(request)

    def submit(self, request):
        self.requests.append(request)
        for epoch in request.released.tolist():
            self.held.pop(epoch, None)
        ends, trees, news = [], [], np.split(request.tokens, request.counts.cumsum())
        for epoch, at, primes, new in zip(request.epochs.tolist(), request.starts, request.primes, news):
            if primes:
                self.held[epoch] = at, []
            ends.append((at + len(new)) * (epoch in self.held))
            if epoch in self.held:
                start, seen = self.held[epoch]
                assert start + len(seen) == at
                seen += new.tolist()
                trees += [self._draft(start, seen, request.shape)] if request.shape else []
        return answered(DraftReply(request.epochs, np.array(ends, int), forest_of(trees)))

    def _draft(self, start, seen, shape):
        end = start + len(seen)
        text = next((text for text in self.texts if text[start + 1 : end + 1] == seen), [])
        tokens, parents, scores, tip = [seen[-1]], [-1], [0.0], 0
        for token in text[end + 1 :][: shape.levels] or [0]:
            children = [token if self.honest else (token + 1) % self.vocab]
            if shape.top_k > 1:
                children.insert(self._rng.randrange(2), (token + 2) % self.vocab)
            first = len(tokens)
            tokens += children
            parents += [tip] * len(children)
            scores += [scores[tip] - 0.1] * len(children)
            tip = first + (children[0] == (token + 2) % self.vocab)
        return Tree(tokens[: shape.nodes], parents[: shape.nodes], scores[: shape.nodes])
