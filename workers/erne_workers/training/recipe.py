"""The settings of a training run, and the folder in which it keeps its progress."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from erne_workers.errors import ConfigError

FORMAT_VERSION = 1  # of everything under work/


@dataclass(frozen=True)
class CorpusRecipe:
    model: str
    prompts: str | None = None  # by default the model writes them
    chat_template: str | None = None
    answer_tokens: int = 224
    prompt_tokens: int = 1024  # longer prompts are skipped
    shard_chats: int = 256
    seed: int = 0


@dataclass(frozen=True)
class FitRecipe:
    tokens: int = 3_000_000  # in the corpus, prompts included
    epochs: float = 2.0
    draft_vocab: int = 8192
    unroll: int = 4
    batch_tokens: int = 2560  # answer tokens, for each process
    learning_rate: float = 3e-3
    window: int = 320
    final_temperature: float = 1.0  # of the target, late in the run; below 1 favours greedy requests


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a name to write to. A kill leaves either the old file or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    yield partial
    partial.replace(path)


def claim(path: Path, recipe: CorpusRecipe | FitRecipe, remedy: str, **facts: int) -> None:
    """Record the settings that the files beside `path` are made with, or check that they still hold."""
    wanted = {"format_version": FORMAT_VERSION, **asdict(recipe), **facts}
    if not path.exists():
        with atomically(path) as partial:
            partial.write_text(json.dumps(wanted, indent=2))
    stored = json.loads(path.read_text())
    if stored["format_version"] > FORMAT_VERSION:
        raise ConfigError(f"{path} was written by a newer Erne (format {stored['format_version']})")
    for key, value in stored.items():
        if wanted[key] != value:
            raise ConfigError(f"{path.parent} was made with {key} {value}, not {wanted[key]}: {remedy}")
