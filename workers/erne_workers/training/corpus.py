"""Chats and their hidden states on disk, in shards. Only the chats of one batch are ever in memory."""

from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from erne_workers.training.recipe import atomically


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    prompt_length: int
    states: Tensor  # [tokens, 4 * hidden]: the three taps, then the final hidden state


@dataclass(frozen=True)
class Entry:
    """Where an example lies."""

    shard: Path
    start: int
    length: int
    prompt_length: int

    @property
    def answer_length(self) -> int:
        return self.length - self.prompt_length

    def _read(self, name: str) -> Tensor:
        with safe_open(self.shard, framework="pt") as file:
            rows: Tensor = file.get_slice(name)[self.start : self.start + self.length]
            return rows

    def tokens(self) -> Tensor:
        return self._read("tokens")

    def load(self) -> Example:
        return Example(self.tokens().tolist(), self.prompt_length, self._read("states"))


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:06d}.safetensors"


def write_shard(path: Path, examples: list[Example]) -> None:
    tensors = {
        "tokens": torch.tensor(
            [token for example in examples for token in example.tokens], dtype=torch.int64
        ),
        "lengths": torch.tensor([len(example.tokens) for example in examples], dtype=torch.int64),
        "prompt_lengths": torch.tensor([example.prompt_length for example in examples], dtype=torch.int64),
        "states": torch.cat([example.states for example in examples] or [torch.empty(0)]),
    }
    with atomically(path) as partial:
        save_file(tensors, partial)


def read_entries(path: Path) -> list[Entry]:
    with safe_open(path, framework="pt") as file:
        lengths, prompt_lengths = (file.get_tensor(name).tolist() for name in ("lengths", "prompt_lengths"))
    return [Entry(path, *row) for row in zip(accumulate([0, *lengths]), lengths, prompt_lengths)]
