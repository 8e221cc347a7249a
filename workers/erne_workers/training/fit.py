"""The optimisation loop. A step's batch depends only on its number, so a resumed run goes on exactly."""

import pickle
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor

from erne_workers.config import EngineConfig
from erne_workers.device.backend import choose_dtype
from erne_workers.errors import ConfigError, first_line
from erne_workers.heads.draft_model import DraftConfig
from erne_workers.training.batches import Batch, Example, plan_batches
from erne_workers.training.corpus import Chat, Entry
from erne_workers.training.folder import FORMAT_KEY, WORK_FORMAT, atomically, require_known_format
from erne_workers.training.optimizers import Optimizers
from erne_workers.training.recipe import CorpusRecipe, FitRecipe
from erne_workers.training.start import StartingHead, StudentFactory
from erne_workers.training.student import Student
from erne_workers.training.target import TargetRanks
from erne_workers.training.teachers import TargetTeacher

MAX_HELD_OUT = 64  # chats, or a tenth of them if that is fewer
SAMPLED_CHATS = 32  # enough to measure the size of each channel
BATCHES_AHEAD = 2  # so many batches' hidden states may wait for the trainer
_WARMUP_STEPS = 20
_DECAY_SHARE = 0.6  # the learning rate falls to zero over this last part of the run
_MAX_GRADIENT_NORM = 1.0
_SEED_BITS = 63


@dataclass(frozen=True)
class Acceptance:
    """How well a head drafts greedy chains for the held-out chats."""

    rates: list[float]  # for each depth, the share of drafts that are accepted if those before them were

    @property
    def accepted_length(self) -> float:
        """The tokens that a step gives with such a chain: its accepted drafts, and the target's own token."""
        length = 1.0
        chain_probability = 1.0
        for rate in self.rates:
            chain_probability *= rate
            length += chain_probability
        return length


class Trainer:
    """Fits a student to a corpus. With several processes, each runs one, on batches of its own."""

    def __init__(
        self,
        config: EngineConfig,
        corpus: CorpusRecipe,
        recipe: FitRecipe,
        head: StartingHead | DraftConfig,
        entries: list[Entry],
        target: TargetRanks,
        accelerator: Accelerator,
    ) -> None:
        """`head` is the one to go on from, or the config of a new one."""
        if len(entries) < 2:
            raise ConfigError(f"training needs at least 2 answered prompts, and there are {len(entries)}")
        self._corpus = corpus
        self._recipe = recipe
        self._target = target
        self._accelerator = accelerator
        self._dtype = choose_dtype(config.dtype, accelerator.device)

        held_out_count = max(1, min(MAX_HELD_OUT, len(entries) // 10))
        training_entries = entries[held_out_count:]
        epochs = [
            plan_batches(training_entries, recipe, random.Random(f"{corpus.seed}/{epoch}"))
            for epoch in range(int(recipe.epochs) + 1)
        ]
        self._batches = [batch for epoch in epochs for batch in epoch]
        self.step = 0
        self.steps = max(1, int(recipe.epochs * len(epochs[0]) / accelerator.num_processes))

        self._held_out: list[list[Example]] = []  # in batches. Only the main process evaluates
        if accelerator.is_main_process:
            held_out_batches = plan_batches(entries[:held_out_count], recipe, random.Random(0))
            self._held_out = [self._examples(batch) for batch in held_out_batches]

        positions = corpus.prompt_tokens + corpus.answer_tokens + recipe.unroll + 1
        factory = StudentFactory(config, accelerator.device, self._dtype, positions)
        self._target_lm_head = factory.target_lm_head
        samples = self._examples(training_entries[:SAMPLED_CHATS])
        self.starting_acceptance: Acceptance | None = None  # of the head that it goes on from
        if isinstance(head, StartingHead):
            self.starting_acceptance = self._evaluate(factory.copy_of(head))
            self.student = factory.going_on_from(head, recipe, training_entries, samples)
        else:
            self.student = factory.from_scratch(head, training_entries, samples, corpus.seed)
        self._teacher_lm_head = self._target_lm_head[self.student.head.token_ids]
        has_fast_bfloat16 = choose_dtype("auto", accelerator.device) == torch.bfloat16
        self._optimizers = Optimizers(self.student, has_fast_bfloat16)
        self._model = accelerator.prepare_model(self.student)  # averages the processes' gradients

    def _examples(self, entries: list[Entry]) -> list[Example]:
        return self._target.examples([entry.load() for entry in entries], self._corpus.prompt_tokens)

    def _batch_of(self, examples: list[Example], window: int, rng: random.Random | None) -> Batch:
        batch = Batch.of(examples, window, rng, self._accelerator.device)
        return replace(batch, states=batch.states.to(self._dtype))

    def _autocast(self) -> torch.autocast:
        device_type = self._accelerator.device.type
        return torch.autocast(device_type, self._dtype, enabled=self._dtype != torch.float32)

    def _batch_number(self, step: int) -> int:
        return int(step * self._accelerator.num_processes + self._accelerator.process_index)

    def _chats_of(self, step: int) -> list[Chat]:
        entries = self._batches[self._batch_number(step) % len(self._batches)]
        return [entry.load() for entry in entries]

    def run(self) -> Iterator[float]:
        """Takes the steps that are left, and yields the loss after each."""
        # On a CPU, the target and the trainer take turns, so that each has all the cores.
        ahead = 0 if self._accelerator.device.type == "cpu" else BATCHES_AHEAD
        batches = map(self._chats_of, range(self.step, self.steps))
        for examples in self._target.stream(batches, self._corpus.prompt_tokens, ahead):
            yield self._train_step(examples)

    def _train_step(self, examples: list[Example]) -> float:
        recipe = self._recipe
        rng = random.Random(f"{self._corpus.seed}/batch {self._batch_number(self.step)}")
        batch = self._batch_of(examples, recipe.window, rng)

        warmup = (self.step + 1) / _WARMUP_STEPS
        decay = (1 - self.step / self.steps) / _DECAY_SHARE
        learning_rate = recipe.learning_rate * min(1, warmup, decay)
        temperature = recipe.final_temperature if decay < 1 else 1.0

        final_states = self.student.final_states(batch.states)
        logit_cap = self.student.config.target.traits.logit_cap
        seed = rng.getrandbits(_SEED_BITS)
        teacher = TargetTeacher(batch, final_states, self._teacher_lm_head, logit_cap, temperature, seed)
        with self._autocast():
            loss = self._model(batch, teacher, recipe.unroll)
        self._accelerator.backward(loss)
        torch.nn.utils.clip_grad_norm_(self.student.parameters(), _MAX_GRADIENT_NORM)
        self._optimizers.step(learning_rate)
        self.step += 1
        return float(loss.detach())

    def evaluate(self) -> Acceptance:
        """How well the student drafts for the held-out chats."""
        return self._evaluate(self.student)

    @torch.no_grad()
    def _evaluate(self, student: Student) -> Acceptance:
        depth = self._recipe.unroll
        accepted = torch.zeros(depth, device=self._accelerator.device)
        tried = torch.zeros_like(accepted)
        for examples in self._held_out:
            batch = self._batch_of(examples, student.config.window, rng=None)
            teacher = TargetTeacher(batch, student.final_states(batch.states), self._target_lm_head)
            with self._autocast():
                features = student.encode(batch.states)
                batch_accepted, batch_tried = student.count_accepted(batch, features, teacher, depth)
            accepted += batch_accepted
            tried += batch_tried
        return Acceptance((accepted / tried.clamp(min=1)).tolist())

    def _trained_tensors(self) -> dict[str, Tensor]:
        """Views of the weights that training changes, by their names in a checkpoint."""
        weights = self.student.trained_weights()
        return {part.name: view for weight in weights for part, view in weight.views()}

    def save(self, path: Path) -> None:
        """Writes all that `restore` needs and that does not follow from the recipes."""
        state = {
            FORMAT_KEY: WORK_FORMAT,
            "step": self.step,
            "weights": self._trained_tensors(),
            "optimizers": self._optimizers.state(),
        }
        with atomically(path) as partial:
            torch.save(state, partial)

    def restore(self, path: Path) -> None:
        """Goes on from a saved state."""
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            raise ConfigError(f"{path} is damaged; delete it to fit afresh: {first_line(error)}") from None
        require_known_format(state.get(FORMAT_KEY, 1), path)  # format 1 has no such key

        self.step = state["step"]
        for name, view in self._trained_tensors().items():
            view.copy_(state["weights"][name])
        self._optimizers.restore(state["optimizers"])
