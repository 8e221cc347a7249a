"""A head as it trains, whatever its kind. Shapes: B chats of L tokens, with R roots each."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from erne_workers.device.backend import Backend
from erne_workers.device.padded_attention import rotate
from erne_workers.heads.draft_model import DraftConfig, TappedModel
from erne_workers.models.layers import Linear, LinearFactory, Norm, Weight, weights_of
from erne_workers.training.batches import Batch, at_positions
from erne_workers.training.teachers import ALL_ROWS, Rows, Teacher

_DEPTH_WEIGHT = 0.8  # the loss at depth k counts 0.8 ** k, as in EAGLE-3. DSpark's authors take 0.78 ** k


class Drafts(NamedTuple):
    """What a head predicts at one depth, for the first R' roots of a batch."""

    logits: Tensor  # [B, R', rows of `lm_head`]
    confidence: Tensor | None = None  # [B, R']: the logit of its own estimate that the draft is accepted


class Student(nn.Module, ABC):
    """A head and its encoder, with float32 weights that are never packed."""

    # [taps * target hidden]: a factor on `fc`'s input, whose channels differ in size a thousandfold.
    tap_scale: Tensor
    rope: Tensor

    def __init__(self, config: DraftConfig, device: torch.device, positions: int) -> None:
        """`positions` is the length of the longest chat, plus the depth, plus one."""
        super().__init__()
        backend = Backend(device)
        self.config = config
        self.encoder = config.build_encoder(backend)
        head = config.build(LinearFactory(backend))
        assert isinstance(head, TappedModel)
        self.head = head
        self._taps_width = len(config.taps) * config.target.sizes.hidden
        self.register_buffer("tap_scale", torch.ones(self._taps_width, device=device))
        self.register_buffer("rope", config.sizes.rope_table(positions).to(device), persistent=False)

    # Its weights

    @property
    @abstractmethod
    def fc(self) -> Linear | None:
        """The encoder's layer that fuses the taps, if it has one."""

    @property
    def final_norm(self) -> Norm:
        """The norm before `lm_head`."""
        norm = self.head.get_submodule("norm")
        assert isinstance(norm, Norm)
        return norm

    def frozen_weights(self) -> list[Weight]:
        """The weights that training never changes."""
        return [self.head.embedding, self.head.lm_head]

    def tables(self) -> list[Weight]:
        """The trained matrices whose rows stand alone, such as one for each token."""
        return []

    def unfreeze(self, encoder: bool = True) -> None:
        """Has it train, with or without its encoder. Features stay valid only while that is frozen."""
        frozen = self.frozen_weights()
        if not encoder:
            frozen += weights_of(self.encoder)
        for weight in weights_of(self):
            weight.weight.requires_grad_(weight not in frozen)

    def trained_weights(self) -> list[Weight]:
        """The weights that `unfreeze` has set free."""
        return [weight for weight in weights_of(self) if weight.weight.requires_grad]

    def set_vocabulary(self, token_ids: Tensor, lm_head: Tensor) -> None:
        """Makes it draft these of the target's tokens. `lm_head` has a row for each, and is never trained."""
        self.config = replace(self.config, draft_vocab_size=len(token_ids))
        self.head.token_ids = token_ids
        self.head.lm_head.weight.data = lm_head

    # From the target's hidden states to features

    def fc_input(self, states: Tensor) -> Tensor:
        """An example's states -> the input of `fc` before `tap_scale`, [..., taps * target hidden]."""
        return states[..., : self._taps_width]

    def final_states(self, states: Tensor) -> Tensor:
        """An example's states -> the input of the target's `lm_head`, [..., target hidden]."""
        return states[..., self._taps_width :]

    def encode(self, states: Tensor) -> Tensor:
        """An example's states -> the features that a drafter would be sent, [..., feature width]."""
        taps = self.fc_input(states)
        if self.fc is None:
            return taps
        return self.fc.forward(taps * self.tap_scale.to(taps.dtype))

    # Drafting

    def _rotated_heads(self, qkv: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values in float32, each [B, tokens, its heads, head_dim], after RoPE."""
        sizes = self.config.sizes
        by_head = qkv.float().unflatten(-1, (-1, sizes.head_dim))
        queries_and_keys, values = by_head.split([sizes.heads + sizes.kv_heads, sizes.kv_heads], dim=2)
        rotated = rotate(queries_and_keys, self.rope[positions])
        queries, keys = rotated.split([sizes.heads, sizes.kv_heads], dim=2)
        return queries, keys, values

    @abstractmethod
    def unroll(
        self, batch: Batch, features: Tensor, depth: int, thinned: bool = False, rows: Rows = ALL_ROWS
    ) -> Iterator[Drafts]:
        """The drafts at each depth, given that those before them were right. features: [B, L, width].

        At depth k, root i predicts what the target predicts at position i + k + 1. If `thinned`, only the
        first roots are drafted from, so that a step can afford more different chats. Only the `rows` of
        `lm_head` get logits.
        """

    def loss(self, batch: Batch, features: Tensor, teacher: Teacher, depth: int) -> Tensor:
        """The weighted sum, over the depths, of the drafts' mean loss."""
        total = torch.zeros((), device=features.device)
        levels = self.unroll(batch, features, depth, thinned=True, rows=teacher.rows)
        for level, drafts in enumerate(levels):
            positions = batch.roots[:, : drafts.logits.shape[1]] + level + 1
            losses = teacher.losses(drafts.logits, positions)
            if drafts.confidence is not None:
                acceptance = teacher.acceptance(drafts.logits, positions)
                errors = F.binary_cross_entropy_with_logits(drafts.confidence, acceptance, reduction="none")
                losses = losses + errors
            is_real = positions < teacher.ends
            mean = losses.masked_fill(~is_real, 0).sum() / is_real.sum().clamp(min=1)
            total = total + _DEPTH_WEIGHT**level * mean
        return total

    def forward(self, batch: Batch, teacher: Teacher, depth: int) -> Tensor:
        """The loss on a batch of the target's hidden states."""
        return self.loss(batch, self.encode(batch.states), teacher, depth)

    @torch.no_grad()
    def count_accepted(
        self, batch: Batch, features: Tensor, teacher: Teacher, depth: int
    ) -> tuple[Tensor, Tensor]:
        """Each [depth]: how many greedy drafts are accepted at each depth, and how many are tried."""
        alive = torch.ones_like(batch.roots, dtype=torch.bool)
        accepted = []
        tried = []
        for level, drafts in enumerate(self.unroll(batch, features, depth)):
            positions = batch.roots + level + 1
            choices = teacher.choices(positions)
            alive &= positions < teacher.ends
            tried.append(alive.sum())
            alive &= self.head.token_ids[drafts.logits.argmax(-1)] == choices
            accepted.append(alive.sum())
            # Where the answer was sampled otherwise, the chat no longer follows the chain.
            alive &= at_positions(batch.tokens, positions + 1) == choices
        return torch.stack(accepted), torch.stack(tried)
