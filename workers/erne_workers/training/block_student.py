"""A block head as it trains: one pass runs a block after each root, as the drafter would.

Shapes: B chats of L tokens, with R roots each, and blocks of S tokens. A block's anchor follows its root.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from erne_workers.heads.block import BlockConfig, BlockEncoder, BlockHead, LayerAttention
from erne_workers.models.layers import Linear, Weight
from erne_workers.training.batches import Batch, at_positions
from erne_workers.training.student import Drafts, Student
from erne_workers.training.teachers import ALL_ROWS, Rows

_DRAFTS_PER_TOKEN = 2  # in a step, for each token of an answer. That is about what an EAGLE head makes


def _visibility(roots: Tensor, length: int, config: BlockConfig, attention: LayerAttention) -> Tensor:
    """[B, 1, R * S, L + R * S]: which of the context's keys, and then the blocks', each query sees."""
    chats, blocks = roots.shape
    device = roots.device
    offsets = torch.arange(config.block_size, device=device).repeat(blocks)  # [R * S]
    block_of = torch.arange(blocks, device=device).repeat_interleave(config.block_size)
    query_roots = roots[:, block_of, None]  # [B, R * S, 1]

    # Each key's position, counted from the query's anchor.
    context_offsets = torch.arange(length, device=device) - query_roots - 1  # [B, R * S, L]
    sees_context = (context_offsets < 0) & (context_offsets >= -config.window)
    sees_block = block_of[:, None] == block_of  # [R * S, R * S]
    if attention.causal:
        sees_block &= offsets <= offsets[:, None]
    if attention.window:
        newest = 0 if attention.window_from_anchor else offsets[:, None]
        sees_context &= context_offsets > newest - attention.window
        sees_block &= offsets > newest - attention.window
    return torch.cat([sees_context, sees_block.expand(chats, -1, -1)], dim=-1)[:, None]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """Each is [B, its tokens, its heads, head_dim] -> [B, queries, heads * head_dim]."""
    # With a mask, PyTorch's fused kernels want a key for each query head.
    group = queries.shape[2] // keys.shape[2]
    attended = F.scaled_dot_product_attention(
        queries.transpose(1, 2),
        keys.transpose(1, 2).repeat_interleave(group, dim=1),
        values.transpose(1, 2).repeat_interleave(group, dim=1),
        attn_mask=visible,
    )
    return attended.transpose(1, 2).flatten(2)


class BlockStudent(Student):
    """A DSpark head, or without its Markov bias and its confidence a DFlash head."""

    config: BlockConfig
    encoder: BlockEncoder
    head: BlockHead

    @property
    def fc(self) -> Linear:
        return self.encoder.fc

    def tables(self) -> list[Weight]:
        tables: list[Weight] = []
        if self.config.markov_rank:
            tables += [self.head.markov_in, self.head.markov_out]
        if self.config.confidence:
            tables.append(self.head.confidence)
        return tables

    def encode(self, states: Tensor) -> Tensor:
        return self.encoder.norm.forward(super().encode(states))

    def unroll(
        self, batch: Batch, features: Tensor, depth: int, thinned: bool = False, rows: Rows = ALL_ROWS
    ) -> Iterator[Drafts]:
        """The Markov bias and the confidence at each depth read the true token before the draft."""
        config = self.config
        roots = batch.roots
        if thinned:
            roots = roots[:, : math.ceil(roots.shape[1] * _DRAFTS_PER_TOKEN / config.block_size)]
        outputs = self._run_blocks(batch.tokens, features, roots)
        drafting_outputs = outputs[:, :, config.block_size - config.drafts :].unbind(2)
        for level, output in enumerate(drafting_outputs[:depth]):
            previous = at_positions(batch.tokens, roots + level + 1)
            yield self._drafts(output, previous, rows)

    def _run_blocks(self, tokens: Tensor, features: Tensor, roots: Tensor) -> Tensor:
        """[B, R, S, hidden]: the input of `lm_head` for each token of each block."""
        config = self.config
        length = tokens.shape[1]
        context_positions = torch.arange(length, device=roots.device)
        offsets = torch.arange(config.block_size, device=roots.device)
        anchors = (roots + 1).clamp(max=length - 1)
        block_positions = (anchors[..., None] + offsets).flatten(1)
        block_tokens = torch.where(offsets > 0, config.mask_token, at_positions(tokens, anchors)[..., None])
        visible = {kind: _visibility(roots, length, config, kind) for kind in set(config.attention)}

        hidden = self.head.embed(block_tokens.flatten(1)).float()
        for layer, attention in zip(self.head.layers, config.attention):
            _, context_keys, context_values = self._rotated_heads(layer.project(features), context_positions)
            qkv = layer.project(layer.input_norm.forward(hidden))
            queries, block_keys, block_values = self._rotated_heads(qkv, block_positions)
            keys = torch.cat([context_keys, block_keys], dim=1)
            values = torch.cat([context_values, block_values], dim=1)
            attended = _attend(queries, keys, values, visible[attention])
            mlp_output, residual = layer.after_attention(attended, hidden)
            hidden = mlp_output + residual
        return torch.unflatten(self.head.norm.forward(hidden), 1, (-1, config.block_size))

    def _drafts(self, output: Tensor, previous: Tensor, rows: Rows) -> Drafts:
        """output: [B, R, hidden] of one token in each block; previous: [B, R], the token before its draft."""
        head = self.head
        logits = F.linear(output * self.config.logit_scale, head.lm_head.weight[rows])
        if self.config.logit_cap:
            logits = head.kernels.softcap(logits, self.config.logit_cap)
        confidence_input = output
        if self.config.markov_rank:
            markov = F.embedding(previous, head.markov_in.weight)
            logits = logits + F.linear(markov, head.markov_out.weight[rows])
            if self.config.confidence_reads_markov:
                confidence_input = torch.cat([output, markov], dim=-1)
        if not self.config.confidence:
            return Drafts(logits)
        confidence = F.linear(confidence_input, head.confidence.weight, head.confidence_bias.weight)
        return Drafts(logits, confidence.squeeze(-1).float())
