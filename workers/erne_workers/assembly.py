"""Builds runners, drafters and engines from a config. `local_engine` shows how the parts fit together."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from erne_workers.config import EngineConfig
from erne_workers.device.attention import MAX_NODES, PAGE_SIZE
from erne_workers.device.backend import Backend, choose_backend
from erne_workers.device.cpu.kernels import CpuKernels
from erne_workers.device.graphs import CpuGraphs, CudaGraphs, Graphs
from erne_workers.device.group import RankGroup
from erne_workers.device.memory import free_memory
from erne_workers.drafter.drafter import Drafter, LocalLink
from erne_workers.drafter.kinds import EXPANDERS
from erne_workers.errors import ConfigError
from erne_workers.heads.draft_model import DraftConfig, FeatureEncoder
from erne_workers.kv.cache_pool import CachePool
from erne_workers.kv.features import FeatureStore
from erne_workers.kv.layout import Capacity
from erne_workers.kv.table import table_width
from erne_workers.models.quantization.declared import quantize_on_load
from erne_workers.models.target import Target
from erne_workers.proposers.grammar import GrammarProposer
from erne_workers.proposers.ngram import NgramProposer
from erne_workers.proposers.remote import DrafterProposer
from erne_workers.sampling.constraints import ConstraintFactory
from erne_workers.sampling.sampler import Sampler
from erne_workers.speculation.chains import ChainProposer
from erne_workers.speculation.policy.controller import SpeculationController
from erne_workers.speculation.policy.cost_model import CostModel
from erne_workers.speculation.policy.cost_tracker import CostTracker
from erne_workers.speculation.speculator import Speculator
from erne_workers.transport.draft_messages import DraftLink
from erne_workers.transport.stats import Stats
from erne_workers.verifier.batch import Batch
from erne_workers.verifier.budget import Budget, logit_rows
from erne_workers.verifier.engine import Engine
from erne_workers.verifier.graphed import GraphedRunner
from erne_workers.verifier.heads import Heads
from erne_workers.verifier.measure import measure_forward, warm_up
from erne_workers.verifier.memory import RankMemory
from erne_workers.verifier.runner import Runner
from erne_workers.verifier.scheduler import Scheduler

Links = Callable[[], Iterable[DraftLink]]  # gives the drafters that are up now


def local_engine(config: EngineConfig, costs: CostModel | None = None) -> Engine:
    """A verifier of one rank and its drafter, both in this process."""
    links = colocated_links(config)
    runner = build_runner(config, target_backend(config), RankGroup())
    return build_engine(config, runner, links, costs=costs)


def colocated_links(config: EngineConfig) -> Links:
    """A drafter in this process. Call it before `build_runner`, whose KV cache takes all that is left."""
    links = [LocalLink(build_drafter(config))] if config.head_source else []
    return lambda: links


def target_backend(config: EngineConfig) -> Backend:
    return choose_backend(config.device, config.dtype, config.target.head_dims, config.threads)


def graphs_for(backend: Backend, eager: bool = False, ranks: int = 1) -> Graphs | None:
    """CUDA graphs, or their like on a CPU, if this backend can have them."""
    if eager:
        return None
    if isinstance(backend.kernels, CpuKernels):
        return CpuGraphs(backend.kernels) if ranks == 1 else None  # a tape cannot hold gloo's collectives
    return CudaGraphs() if backend.kernels.capturable else None


def build_runner(
    config: EngineConfig, backend: Backend, group: RankGroup, encoder: FeatureEncoder | None = None
) -> Runner:
    """Load a rank's share of the target; every rank calls this. Rank 0 also gets the head's encoder."""
    backend = group.agree_on_backend(backend, config.threads)
    if config.custom_all_reduce:
        group = group.with_symmetric_memory(backend)
    positions = config.context_length + MAX_NODES  # a tree may reach past the end of the context
    target = Target(config.target.found_in(config.checkpoint), backend, group, positions)
    target.load(config.checkpoint)
    if group.rank == 0 and encoder is None and config.head_checkpoint:
        encoder = config.head_checkpoint.load_encoder(backend)
    return runner_for(config, target, encoder)


def runner_for(config: EngineConfig, target: Target, encoder: FeatureEncoder | None) -> Runner:
    """The runner of a target that has its weights, with nothing left to compile or to capture."""
    backend = target.backend
    group = target.group
    memory = RankMemory.of(
        config.target,
        backend.dtype,
        rank=group.rank,
        ranks=group.size,
        positions=target.positions,
        rows=config.max_sequences,
        prefill_chunk=config.prefill_chunk,
    )
    free = free_memory(backend.device, config.memory_fraction)
    rank_capacity = memory.capacity(config.kv_tokens, config.context_length, free)
    capacity = Capacity.least_of(group.agreement.gather(rank_capacity))

    graphs = graphs_for(backend, config.eager, group.size)
    if graphs:
        runner: Runner = GraphedRunner(target, capacity, config.max_sequences, encoder, graphs)
    else:
        runner = Runner(target, capacity, config.max_sequences, encoder)
    if backend.kernels.compiles:
        warm_up(runner, logit_rows(config.max_sequences))
    group.share_fallbacks(backend.kernels.fallbacks)
    return runner


def build_drafter(config: EngineConfig, max_sequences: int | None = None) -> Drafter:
    """Load the config's head or sibling, with room for so many sequences."""
    head = config.head_checkpoint
    if head is None:
        raise ConfigError(f"no head is bundled for {config.model}: name one with --head, or run `erne train`")
    backend = choose_backend(config.device, config.dtype, head.config.sizes.head_dim, config.threads)
    # Drafting on a CPU is bound by memory, and rounding its weights can cost only acceptance.
    quantization = quantize_on_load("int8") if isinstance(backend.kernels, CpuKernels) else None
    model = head.load_head(backend, quantization)
    return drafter_for(config, head.config, model, backend, max_sequences or config.max_sequences)


def drafter_for(
    config: EngineConfig, head: DraftConfig, model: object, backend: Backend, sequences: int
) -> Drafter:
    """The drafter of a loaded `model`, which `head` built. Afterwards a GPU compiles and captures no more."""
    graphs = graphs_for(backend, config.eager)
    expander = EXPANDERS[type(head)](model, backend, sequences, config.context_length, graphs)
    drafter = Drafter(expander, config.context_length)
    if backend.kernels.compiles or (graphs and graphs.pads):
        drafter.warm_up(config.draft_shapes)
    drafter.measure_costs()
    return drafter


def build_engine(
    config: EngineConfig,
    runner: Runner,
    links: Links,
    *,
    costs: CostModel | None = None,
    remote: bool = False,
    bulk_bytes: float = math.inf,
    heads: Heads | None = None,
    clock: Callable[[], float] = time.perf_counter,
) -> Engine:
    """The engine around rank 0's runner.

    Without `costs`, it takes a second or so to measure them. `remote` says that the drafters are processes
    of their own, and a priming of `bulk_bytes` or more then takes their channel for large requests.
    `heads` take the place of `links`, on a verifier whose head can be changed.
    """
    backend = runner.backend
    stats = Stats()
    max_logit_rows = logit_rows(config.max_sequences)
    if costs is None:
        costs = measure_forward(runner, config.context_length)
        costs = replace(costs, drafter_has_own_device=remote and backend.asynchronous)

    features = FeatureStore(runner.capacity.pages, runner.feature_width, backend.dtype)
    width = table_width(config.context_length)
    pool = CachePool(runner.layout, runner.capacity, config.max_sequences, width, config.prefill_chunk)
    batch = Batch(pool, Sampler(backend, runner.tables), features, runner.target.adapters)

    def count_fallback() -> None:
        stats.drafter_fallbacks += 1

    def proposer_for(links: Links, window: int) -> DrafterProposer:
        bulk_positions = bulk_bytes / max(1, runner.feature_width * backend.dtype.itemsize)
        sibling_chunk = None if runner.feature_width else config.prefill_chunk
        return DrafterProposer(
            batch,
            links,
            window,
            runner.vocab_size,
            count_fallback,
            clock,
            bulk_positions,
            sibling_chunk,
            funding=lambda: controller.account.fullness,
        )

    window = config.head_config.window if config.head_config else 0
    proposer = heads or proposer_for(links, window)
    chain_proposers: list[ChainProposer] = [NgramProposer(batch, config.copy_drafts), GrammarProposer(batch)]
    tracker = CostTracker(replace(costs, max_step_tokens=max_logit_rows))
    controller = SpeculationController(batch, proposer, tracker, clock)
    budget = Budget(config.prefill_chunk, max_logit_rows, costs=lambda: controller.costs)

    engine = Engine(
        runner=runner,
        scheduler=Scheduler(batch, budget),
        speculator=Speculator(batch, proposer, chain_proposers, controller, clock),
        constraint_factory=ConstraintFactory(config.checkpoint, runner.vocab_size),
        stats=stats,
        max_model_len=min(config.context_length, runner.capacity.pages * PAGE_SIZE),
    )
    if heads:
        heads.attach(engine, lambda head: proposer_for(head.links, head.window))
    return engine
