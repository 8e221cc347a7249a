"""Recognises from its files what kind of draft model `--head` names, and loads it strictly."""

from dataclasses import replace

import torch
from torch import Tensor

from erne_workers.device.backend import Backend
from erne_workers.errors import CheckpointError, ConfigError
from erne_workers.heads import MTP_HEAD
from erne_workers.heads.block import BlockConfig
from erne_workers.heads.block_checkpoint import is_block_head, read_block_config
from erne_workers.heads.draft_model import DraftConfig, DraftModel, FeatureEncoder
from erne_workers.heads.eagle_checkpoint import read_eagle_config
from erne_workers.heads.files import LM_HEAD, HeadFiles, HeadOverrides
from erne_workers.heads.keys import LAYER_SECTION, require_known_format
from erne_workers.heads.mtp import MtpCheckpoint
from erne_workers.heads.sibling import SiblingCheckpoint, is_sibling
from erne_workers.models.checkpoint import CONFIG, Checkpoint
from erne_workers.models.config import TargetConfig
from erne_workers.models.layers import LinearFactory, load_weights, shapes_of, weights_of
from erne_workers.models.quantization.declared import Quantization

_ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


class HeadCheckpoint:
    """The files of an EAGLE head or a block head, checked against their config and against the target.

    A head with a smaller vocabulary than its target's has two more tensors. `d2t` is the offset from each
    draft id to its target id, and `t2d` marks the target ids that have a draft id.
    """

    def __init__(self, files: HeadFiles, target: Checkpoint, overrides: HeadOverrides) -> None:
        self.files = files
        self._target = target
        read_config = read_block_config if is_block_head(files) else read_eagle_config
        self.config: DraftConfig = read_config(files, TargetConfig.load(target), target.config, overrides)
        if isinstance(self.config, BlockConfig) and self.config.interleaved_rope:
            files.deinterleave_rope(self.config.sizes.head_dim)
        self._check_taps()
        self._check_tensors()
        self.token_ids = self._read_token_ids()

    def _check_taps(self) -> None:
        layers = self.config.target.layers
        if not all(0 <= tap <= layers for tap in self.config.taps):
            raise ConfigError(
                f"{self.files.source}: taps {list(self.config.taps)} do not fit a target of {layers} layers"
            )

    def _check_tensors(self) -> None:
        """Raises unless the files hold just the tensors that the config implies."""
        weightless = Backend(torch.device("meta"))
        head = self.config.build(LinearFactory(weightless))
        encoder = self.config.build_encoder(weightless)
        shapes = shapes_of([*head.stored_weights(), *weights_of(encoder)])
        self.files.require(shapes)
        self.files.refuse_others({*shapes, "d2t", "t2d"})

    def _read_token_ids(self) -> Tensor:
        """[draft vocabulary]: the target id of each draft id."""
        files = self.files
        vocab_size = self.config.target.vocab_size
        token_ids = torch.arange(self.config.draft_vocab_size)
        if "d2t" in files.files or len(token_ids) != self._full_vocab_size():
            files.require({"d2t": (len(token_ids),)})
            token_ids += files.read("d2t").long()

        in_range = token_ids.min() >= 0 and token_ids.max() < vocab_size
        if not in_range or len(token_ids.unique()) < len(token_ids):
            raise CheckpointError(f"{files.source}: d2t does not map to distinct ids below {vocab_size}")
        if "t2d" in files.files:
            files.require({"t2d": (vocab_size,)})
            is_drafted = files.read("t2d")  # some trainers leave it all false
            if is_drafted.any() and not is_drafted[token_ids].all():
                raise CheckpointError(f"{files.source}: d2t and t2d name different tokens")
        return token_ids

    def _full_vocab_size(self) -> int:
        """The number of tokens that both the head and the target know."""
        target_size = self.config.target.vocab_size
        if not self.config.own_lm_head:
            return target_size
        keys = self.files.config.get(LAYER_SECTION) or self.files.config
        return self.files.fitted_rows(LM_HEAD, keys.get("vocab_size") or target_size)

    def load_encoder(self, backend: Backend) -> FeatureEncoder:
        """The part of the head that runs on the verifier."""
        encoder = self.config.build_encoder(backend)
        load_weights(weights_of(encoder), self.files)
        return encoder

    def load_head(self, backend: Backend, quantization: Quantization | None = None) -> DraftModel:
        """The part of the head that runs on the drafter, with its own linear layers in `quantization`."""
        config = self.config
        if not config.own_lm_head:  # the target's may be quantized
            config = replace(config, target=config.target.found_in(self._target))
        head = config.build(LinearFactory(backend, quantization))
        load_weights(head.stored_weights(), self.files)
        load_weights(head.borrowed(), self._target)
        head.token_ids = self.token_ids.to(backend.device)
        return head


DraftCheckpoint = HeadCheckpoint | SiblingCheckpoint | MtpCheckpoint


def open_head(
    source: str, target: Checkpoint, overrides: HeadOverrides, revision: str | None = None
) -> DraftCheckpoint:
    """The checkpoint of the draft model in a folder, on the hub, or among the target's own tensors."""
    if source == MTP_HEAD:
        if revision:
            raise ConfigError(f"head_revision is {revision}, but an MTP layer has its model's revision")
        return MtpCheckpoint(target, overrides)
    files = HeadFiles(source, revision, TargetConfig.load(target).vocab_size)
    if files.find(CONFIG):  # first, since a later format may have other files and tensors
        require_known_format(files.config, source)
        _refuse_assistant(files)
    if is_sibling(files):
        return SiblingCheckpoint(Checkpoint(source, revision), target, overrides)
    return HeadCheckpoint(files, target, overrides)


def _refuse_assistant(files: HeadFiles) -> None:
    if files.config.get("model_type") in _ASSISTANT_TYPES:
        raise CheckpointError(
            f"{files.source} is a Gemma 4 assistant, which Erne cannot run, since it reads its target's "
            "KV cache: use an EAGLE-3 or block head"
        )
