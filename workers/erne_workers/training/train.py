"""Runs `erne train`: makes the corpus, fits the head, and writes it out. Each stage resumes after a kill."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)

from erne_workers.config import EngineConfig
from erne_workers.device.backend import choose_dtype
from erne_workers.device.group import LOAD_TIMEOUT
from erne_workers.device.memory import keep_freed_memory
from erne_workers.errors import ConfigError
from erne_workers.heads.draft_model import DraftConfig
from erne_workers.training.corpus import Chat, Entry, read_entries, write_shard
from erne_workers.training.defaults import choose_recipes
from erne_workers.training.devices import target_config, trainer_threads
from erne_workers.training.export import export_head, model_card, require_replaceable
from erne_workers.training.fit import Acceptance, Trainer
from erne_workers.training.folder import RunFolder
from erne_workers.training.generation import Generator, ModelText, longest_chat
from erne_workers.training.kinds import new_head_config
from erne_workers.training.layouts import stored_head
from erne_workers.training.memory import TrainerMemory
from erne_workers.training.start import StartingHead
from erne_workers.training.target import TargetRanks

_SAVE_SECONDS = 60.0
_SAVING_SHARE = 0.05  # of the time, at most: the state of a large head takes long to write
_EVALUATIONS = 10  # in a run
_KEPT_ALLOCATION_BYTES = 2**31 - 1  # the most that the allocator takes; every step reuses large tensors


def train(out: Path, settings: Mapping[str, Any], config: EngineConfig, tp: int, text: ModelText) -> None:
    """Trains a head for `config.model`, which runs on `tp` ranks, into the folder `out`.

    It goes on from `config.head`, unless that is `none`. `settings` has fields of the recipes, with None
    for those that should take their defaults.
    """
    with _denormals_flushed():
        run = _Run(out, settings, config, tp, text)
        run.begin()
        with run.cleanup, run.progress:
            entries = run.make_corpus()
            trainer = run.fit(entries)
        run.finish(trainer, entries)


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """A sharp softmax gives many denormal numbers, on which a CPU can be several times slower.

    Threads inherit this setting as they start, so it must come before torch's first parallel work.
    """
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class _Run:
    """One process's part in a training run. Only the main process prints, saves the state and exports."""

    def __init__(
        self, out: Path, settings: Mapping[str, Any], config: EngineConfig, tp: int, text: ModelText
    ) -> None:
        self._folder = RunFolder(out)
        self._config = config
        self._tp = tp
        self._text = text
        self._start = StartingHead.of(config)
        start_config = self._start.config if self._start else None
        recorded = self._folder.recorded_settings()
        self._corpus, self._fit = choose_recipes(settings, config.target, start_config, recorded)
        self._head = start_config or self._new_head_config()
        self._accelerator = Accelerator(
            cpu=config.device == "cpu" or not torch.cuda.is_available(),
            # One process may wait while another loads a large model, or has it answer a shard.
            kwargs_handlers=[InitProcessGroupKwargs(timeout=LOAD_TIMEOUT)],
        )
        self._generator: Generator | None = None  # it reads the prompts, so it waits for a missing shard
        self.cleanup = ExitStack()

        self._console = Console(quiet=not self._accelerator.is_main_process, markup=False, soft_wrap=True)
        self.progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            speed_estimate_period=math.inf,  # answers end in bursts, so a recent speed would mislead
        )

    def _new_head_config(self) -> DraftConfig:
        # An end of text is never an anchor, and unlike a reserved token it has a trained embedding.
        mask_token = min(self._text.eos_token_ids, default=0)
        return new_head_config(self._config.target, self._fit, mask_token)

    @cached_property
    def _target(self) -> TargetRanks:
        """The model. It loads when it is first needed, after all that could be refused without it."""
        dtype = choose_dtype(self._config.dtype, self._accelerator.device)
        memory = TrainerMemory.of(self._head, dtype, self._corpus, self._fit)
        config = replace(self._config, max_model_len=longest_chat(self._corpus, self._config.context_length))
        config = target_config(config, self._tp, self._accelerator, memory.device)
        return self.cleanup.enter_context(closing(TargetRanks(config, self._tp, self._head.taps)))

    def _counted_tokens(self, length: int, prompt_length: int) -> int:
        """The tokens of a chat that the head sees."""
        return length - max(0, prompt_length - self._corpus.prompt_tokens)

    def _corpus_tokens(self, entries: list[Entry]) -> int:
        return sum(self._counted_tokens(entry.length, entry.prompt_length) for entry in entries)

    def begin(self) -> None:
        """Makes sure that the folder is new or this run's, and records the settings in it."""
        folder = self._folder
        start_files = self._start.files if self._start else None
        if start_files and Path(start_files.source).expanduser().resolve() == folder.out.resolve():
            raise ConfigError(f"--out would replace the head that --from names, {folder.out}: choose another")
        corpus_settings = asdict(self._corpus)
        if self._corpus.lora:
            (adapter,) = self._config.adapters.values()
            corpus_settings["lora_fingerprint"] = adapter.fingerprint
        fit_settings = asdict(self._fit) | {
            "processes": self._accelerator.num_processes,
            "from_fingerprint": start_files.fingerprint if start_files else None,
        }
        folder.corpus.require_settings(corpus_settings)
        folder.fit.require_settings(fit_settings)
        require_replaceable(folder, self._corpus.model)

        self._accelerator.wait_for_everyone()
        if self._accelerator.is_main_process:
            folder.corpus.begin(corpus_settings)
            folder.fit.begin(fit_settings)
        self._accelerator.wait_for_everyone()

    def make_corpus(self) -> list[Entry]:
        """The first shards that hold enough tokens between them, or all that the prompt file gives."""
        wanted_tokens = self._fit.tokens
        task = self.progress.add_task("Generating (tokens)", total=wanted_tokens)
        processes = self._accelerator.num_processes
        entries: list[Entry] = []
        tokens = 0
        for number in itertools.count():
            if number % processes == 0:  # each process makes one of the next shards
                self._ensure_shard(number + self._accelerator.process_index, task, tokens)
                self._accelerator.wait_for_everyone()
            if not self._folder.shard(number).exists():
                self._console.print(f"The prompts gave {tokens:,} of the {wanted_tokens:,} tokens.")
                break
            shard_entries = read_entries(self._folder.shard(number))
            entries += shard_entries
            tokens += self._corpus_tokens(shard_entries)
            if tokens >= wanted_tokens:
                break
        self.progress.update(task, total=tokens, completed=tokens)
        self._generator = None  # and with it the prompts
        return entries

    def _ensure_shard(self, number: int, task: TaskID, tokens_before: int) -> None:
        """Makes a shard, unless it is there already or the prompt file is used up."""
        path = self._folder.shard(number)
        if path.exists():
            return
        if self._generator is None:
            self._generator = Generator(self._corpus, self._text)
            _ = self._target
            # Neither loading nor the shards of an earlier run may count towards the speed.
            self.progress.reset(task, completed=tokens_before)

        def count(chat: Chat) -> None:
            tokens = self._counted_tokens(len(chat.tokens), chat.prompt_length)
            self.progress.advance(task, tokens * self._accelerator.num_processes)

        chats = self._generator.make_shard(number, self._target, on_chat=count)
        if chats is not None:
            write_shard(path, chats)
            if not self._console.is_terminal:  # which shows no bar
                self._console.print(f"Wrote {path.name}{self._time_left(task)}")

    def fit(self, entries: list[Entry]) -> Trainer:
        """Trains to the last step, from the saved state if there is one."""
        torch.set_num_threads(trainer_threads(self._config))
        keep_freed_memory(up_to=_KEPT_ALLOCATION_BYTES)
        trainer = Trainer(
            config=self._config,
            corpus=self._corpus,
            recipe=self._fit,
            head=self._start or self._head,
            entries=entries,
            target=self._target,
            accelerator=self._accelerator,
        )
        if self._folder.state.exists():
            trainer.restore(self._folder.state)
            self._console.print(f"Resuming at step {trainer.step} of {trainer.steps}.")

        task = self.progress.add_task("Training (steps)", total=trainer.steps, completed=trainer.step)
        evaluation_interval = math.ceil(trainer.steps / _EVALUATIONS)
        next_save = time.monotonic() + _SAVE_SECONDS
        for loss in trainer.run():
            self.progress.advance(task)
            if not self._accelerator.is_main_process:
                continue
            should_evaluate = trainer.step % evaluation_interval == 0 or trainer.step == trainer.steps
            if should_evaluate or time.monotonic() > next_save:
                next_save = self._save(trainer)
            if should_evaluate:
                rates = " ".join(f"{rate:.1%}" for rate in trainer.evaluate().rates)
                line = f"Step {trainer.step}: loss {loss:.3f}, held-out acceptance {rates}"
                self._console.print(line + self._time_left(task))
        return trainer

    def _save(self, trainer: Trainer) -> float:
        """Saves the state, and returns the time at which to do so again."""
        began = time.monotonic()
        trainer.save(self._folder.state)
        ended = time.monotonic()
        return ended + max(_SAVE_SECONDS, (ended - began) / _SAVING_SHARE)

    def _time_left(self, task: TaskID) -> str:
        """The end of a line that says how long a stage has to go, if that is known."""
        seconds = self.progress.tasks[task].time_remaining
        return f", {timedelta(seconds=round(seconds))} left" if seconds else ""

    def finish(self, trainer: Trainer, entries: list[Entry]) -> None:
        """Writes the head, and says how well it drafts."""
        if self._accelerator.is_main_process:
            folder = self._folder
            acceptance = trainer.evaluate()
            vocabulary = trainer.student.config.draft_vocab_size
            card = model_card(self._corpus, self._fit, self._corpus_tokens(entries), vocabulary, acceptance)
            require_replaceable(folder, self._corpus.model)  # hours may have passed
            export_head(stored_head(trainer.student, self._start), folder.out, card)

            self._console.print(self._summary(acceptance, before=trainer.starting_acceptance))
            self._console.print(f"Wrote the head to {folder.out}. Only training again needs {folder.work}.")
        self._accelerator.end_training()

    def _summary(self, acceptance: Acceptance, before: Acceptance | None) -> str:
        setting = f"greedy chain:{self._fit.unroll}"
        summary = f"The held-out accepted length for {setting} is {acceptance.accepted_length:.2f}."
        if before:
            summary += f" It was {before.accepted_length:.2f} with {self._fit.from_head}."
        return summary
