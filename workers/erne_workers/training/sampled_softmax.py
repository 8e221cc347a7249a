"""Chooses the part of the draft vocabulary that one training step computes logits for.

For a small head, `lm_head` is most of a step's work, and a batch gives most tokens next to no probability.
A step takes all the likely tokens and a random part of the others. Each of those also stands for the ones
that were left out, so a softmax's denominator is right on average. This is priority sampling.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Each token counts as if the target had been expected to write it so many times more. A token that only the
# head finds likely is then taken often enough to be corrected.
_ADDED_COUNT = 0.003


class VocabularySample(NamedTuple):
    """K tokens of the draft vocabulary."""

    rows: Tensor  # [K], of `lm_head`
    weights: Tensor  # [K] float32: the number of tokens that each stands for, which is 1 for a likely one


def sample_vocabulary(expected_counts: Tensor, size: int, seed: int) -> VocabularySample:
    """At most `size` tokens. expected_counts: [draft vocabulary], the target's probabilities summed."""
    device = expected_counts.device
    vocabulary = len(expected_counts)
    if vocabulary <= size:
        return VocabularySample(torch.arange(vocabulary, device=device), torch.ones_like(expected_counts))

    importance = (expected_counts + _ADDED_COUNT).sqrt()
    generator = torch.Generator(device).manual_seed(seed)
    uniform = 1 - torch.rand(vocabulary, generator=generator, device=device)  # never 0
    priorities, rows = (importance / uniform).topk(size + 1)
    threshold = priorities[-1]
    taken = rows[:-1].sort().values
    return VocabularySample(taken, (threshold / importance[taken]).clamp(min=1))
