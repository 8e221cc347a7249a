"""What a student's drafts are held against: the target's distribution, or only the text that it wrote.

Shapes: B chats, with R drafts each. A draft's position is that of the token before it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from erne_workers.training.batches import Batch, at_positions
from erne_workers.training.sampled_softmax import VocabularySample, sample_vocabulary

Rows = Tensor | slice  # of a head's `lm_head`
ALL_ROWS = slice(None)
_FEWEST_SAMPLED_TOKENS = 2048  # a larger batch samples one for each of its answers' tokens


class Teacher(Protocol):
    """The right answers for one batch."""

    @property
    def ends(self) -> Tensor:
        """[B, 1]: each chat's first position for which it has no answer."""

    @property
    def rows(self) -> Rows:
        """The rows of the head's `lm_head` whose logits it grades."""

    def losses(self, logits: Tensor, positions: Tensor) -> Tensor:
        """logits: [B, R, rows]; positions: [B, R] -> [B, R] float32."""

    def acceptance(self, logits: Tensor, positions: Tensor) -> Tensor:
        """[B, R] float32: the probability that each draft is accepted, without a gradient."""

    def choices(self, positions: Tensor) -> Tensor:
        """[B, R]: the token that a greedy draft must be."""


class _CrossEntropy(torch.autograd.Function):
    """The cross-entropy of logits against a distribution, in the logits' own type.

    Its gradient is the difference of the two distributions. Autograd reaches that in many passes over the
    vocabulary, which on a CPU take a third of a step.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, wanted: Tensor) -> Tensor:
        ctx.save_for_backward(logits.softmax(-1).sub_(wanted))
        return -(wanted * logits.log_softmax(-1)).sum(-1).float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (difference,) = ctx.saved_tensors
        return difference * gradient[..., None].to(difference.dtype), None


@dataclass(frozen=True)
class TargetTeacher:
    """Knows the target's distribution throughout the answers, from its final hidden states."""

    batch: Batch
    final_states: Tensor  # [B, L, hidden]
    lm_head: Tensor  # the target's rows for the draft vocabulary; for `choices`, all of them
    logit_cap: float | None = None  # as in the target's `Traits`
    temperature: float = 1.0
    seed: int = 0  # for its sample of the draft vocabulary

    @property
    def ends(self) -> Tensor:
        return self.batch.lengths[:, None]

    @cached_property
    def _answer_starts(self) -> Tensor:
        """[B, 1]."""
        return self.batch.roots.amin(1, keepdim=True) + 1

    @cached_property
    def _answer_states(self) -> Tensor:
        """[B, the longest answer, hidden]."""
        offsets = torch.arange(self.batch.roots.shape[1], device=self.final_states.device)
        return at_positions(self.final_states, self._answer_starts + offsets)

    def _logits(self, rows: Rows) -> Tensor:
        """[B, the longest answer, rows]."""
        logits = F.linear(self._answer_states, self.lm_head[rows])
        if self.logit_cap:
            return self.logit_cap * torch.tanh(logits / self.logit_cap)
        return logits

    @cached_property
    def _choices(self) -> Tensor:
        return F.linear(self._answer_states, self.lm_head).argmax(-1)

    @cached_property
    def _sample(self) -> VocabularySample:
        probabilities = self._logits(ALL_ROWS).softmax(-1).flatten(0, 1)
        size = max(_FEWEST_SAMPLED_TOKENS, len(probabilities))
        return sample_vocabulary(probabilities.sum(0).float(), size, self.seed)

    @property
    def rows(self) -> Tensor:
        return self._sample.rows

    def _weighted(self, logits: Tensor) -> Tensor:
        """Logits of the sampled tokens, each raised to stand for those that were left out."""
        return logits + self._sample.weights.log().to(logits.dtype)

    @cached_property
    def _sampled_probabilities(self) -> Tensor:
        return self._weighted(self._logits(self.rows) / self.temperature).softmax(-1)

    def _wanted(self, positions: Tensor) -> Tensor:
        return at_positions(self._sampled_probabilities, positions - self._answer_starts)

    def losses(self, logits: Tensor, positions: Tensor) -> Tensor:
        wanted = self._wanted(positions)
        losses: Tensor = _CrossEntropy.apply(self._weighted(logits), wanted)  # type: ignore[no-untyped-call]
        return losses

    def acceptance(self, logits: Tensor, positions: Tensor) -> Tensor:
        drafted = self._weighted(logits.detach()).softmax(-1)
        return torch.minimum(self._wanted(positions), drafted).sum(-1, dtype=torch.float32)

    def choices(self, positions: Tensor) -> Tensor:
        return at_positions(self._choices, positions - self._answer_starts)


@dataclass(frozen=True)
class TextTeacher:
    """Knows only which token came next. One that is not in the draft vocabulary teaches nothing."""

    batch: Batch
    token_ids: Tensor  # the draft vocabulary

    @property
    def ends(self) -> Tensor:
        return self.batch.lengths[:, None] - 1

    @property
    def rows(self) -> slice:
        return ALL_ROWS

    def losses(self, logits: Tensor, positions: Tensor) -> Tensor:
        is_draftable, draft_ids = (self.choices(positions)[..., None] == self.token_ids).max(-1)
        log_drafted = logits.log_softmax(-1, dtype=torch.float32)
        log_right = log_drafted.gather(-1, draft_ids[..., None]).squeeze(-1)
        return -log_right * is_draftable

    def acceptance(self, logits: Tensor, positions: Tensor) -> Tensor:
        is_accepted = self.token_ids[logits.argmax(-1)] == self.choices(positions)
        return is_accepted.float()

    def choices(self, positions: Tensor) -> Tensor:
        return at_positions(self.batch.tokens, positions + 1)
