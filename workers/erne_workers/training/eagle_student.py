"""An EAGLE head as it trains. It is unrolled on its own outputs, as it will run when it drafts.

EAGLE-3 calls this training-time test. Shapes: B chats of L tokens, with R roots each.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from erne_workers.heads.eagle import Eagle3Encoder, EagleConfig, Head
from erne_workers.models.layers import Linear, Weight
from erne_workers.training.batches import Batch, at_positions
from erne_workers.training.student import Drafts, Student
from erne_workers.training.teachers import ALL_ROWS, Rows

_THINNING = 0.6  # each step goes on with this share of the roots, whose chains are independent


class _ChainAttention:
    """Attention, in float32, for a chain of drafts from every root at once.

    A draft attends to the context up to its root, and to the earlier drafts of its own chain and itself.
    A step may have fewer roots than the one before: it then has the first ones.
    """

    def __init__(self, keys: Tensor, values: Tensor, roots: Tensor, window: int) -> None:
        """The context's keys and values: [B, L, kv_heads, head_dim]; roots: [B, R]."""
        self._keys = keys.transpose(1, 2).contiguous()
        self._values = values.transpose(1, 2).contiguous()
        self._chain_keys: list[Tensor] = []  # each [B, kv_heads, R, 1, head_dim]
        self._chain_values: list[Tensor] = []

        length = keys.shape[1]
        distances = roots.clamp(max=length - 1)[:, :, None] - torch.arange(length, device=roots.device)
        visible = (distances >= 0) & (distances < window)
        self._mask = torch.where(visible, 0, -math.inf)[:, None, :, None]  # [B, 1, R, 1, L]

    def extend(self, keys: Tensor, values: Tensor) -> None:
        """Adds a draft to each chain. keys, values: [B, R, kv_heads, head_dim]."""
        self._chain_keys.append(keys.transpose(1, 2).unsqueeze(3))
        self._chain_values.append(values.transpose(1, 2).unsqueeze(3))

    def attend(self, queries: Tensor) -> Tensor:
        """queries: [B, R, heads, head_dim] -> [B, R, heads * head_dim]."""
        _, roots, _, head_dim = queries.shape
        _, kv_heads, length, _ = self._keys.shape
        with torch.autocast(queries.device.type, enabled=False):
            scaled = queries * head_dim**-0.5
            grouped = scaled.unflatten(2, (kv_heads, -1)).transpose(1, 2)  # [B, kv_heads, R, group, head_dim]

            context_scores = (grouped.flatten(2, 3) @ self._keys.mT).unflatten(2, (roots, -1))
            context_scores = context_scores + self._mask[:, :, :roots]
            chain_scores = [(grouped * key[:, :, :roots]).sum(-1, keepdim=True) for key in self._chain_keys]
            weights = torch.cat([context_scores, *chain_scores], dim=-1).softmax(-1)
            context_weights, *chain_weights = weights.split([length] + [1] * len(chain_scores), dim=-1)

            attended = (context_weights.flatten(2, 3) @ self._values).unflatten(2, (roots, -1))
            for weight, value in zip(chain_weights, self._chain_values):
                attended = attended + weight * value[:, :, :roots]
        return torch.flatten(attended.transpose(1, 2), 2)


class EagleStudent(Student):
    """An EAGLE-3 head, or that of EAGLE-1 and EAGLE-2, whose encoder has no weights."""

    config: EagleConfig
    head: Head

    @property
    def fc(self) -> Linear | None:
        return self.encoder.fc if isinstance(self.encoder, Eagle3Encoder) else None

    def frozen_weights(self) -> list[Weight]:
        frozen = super().frozen_weights()
        if not self.config.final_norm:
            frozen.append(self.final_norm)
        return frozen

    def fc_input(self, states: Tensor) -> Tensor:
        taps = super().fc_input(states)
        if not isinstance(self.encoder, Eagle3Encoder):
            return taps
        return self.encoder.fc_input(list(taps.chunk(len(self.config.taps), dim=-1)))

    def unroll(
        self, batch: Batch, features: Tensor, depth: int, thinned: bool = False, rows: Rows = ALL_ROWS
    ) -> Iterator[Drafts]:
        """Step k of the chain from root i has position i + k, and reads the true token i + k + 1."""
        lm_head = self.head.lm_head.weight[rows]
        qkv, residual = self.head.project(batch.tokens[:, 1:], features[:, :-1])
        positions = torch.arange(qkv.shape[1], device=qkv.device)
        queries, keys, values = self._rotated_heads(qkv, positions)

        roots = batch.roots
        attention = _ChainAttention(keys, values, roots, self.config.window)
        attended = attention.attend(at_positions(queries, roots))
        outputs, normed = self.head.finish(attended, at_positions(residual, roots))
        yield Drafts(F.linear(normed, lm_head))

        for step in range(1, depth):
            if thinned:
                count = math.ceil(roots.shape[1] * _THINNING)
                roots = roots[:, :count]
                outputs = outputs[:, :count]
            qkv, residual = self.head.project(at_positions(batch.tokens, roots + step + 1), outputs)
            queries, keys, values = self._rotated_heads(qkv, roots + step)
            attention.extend(keys, values)
            outputs, normed = self.head.finish(attention.attend(queries), residual)
            yield Drafts(F.linear(normed, lm_head))
