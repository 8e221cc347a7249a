"""Everything that can be found wrong with a model and its head before a server starts."""

import torch

from erne_cluster.settings import Settings
from erne_workers.attention.batch import pages_for
from erne_workers.errors import ConfigError
from erne_workers.models.target import Target
from erne_workers.models.tokenizer import read_chat_template
from erne_workers.runtime.device import Backend
from erne_workers.runtime.group import RankGroup


def check_sizes(settings: Settings) -> Target:
    """Reads the configs and the head, but none of the model's weights."""
    config = settings.engine()
    target = Target(config.target, Backend(torch.device("meta")), RankGroup(size=settings.tp), 1)
    if config.kv_tokens and pages_for(config.kv_tokens) < pages_for(config.context_length):
        raise ConfigError(f"kv_tokens ({config.kv_tokens}) is below max_model_len ({config.context_length})")
    config.head_checkpoint  # noqa: B018 - loading it checks it
    if settings.chat_template:
        read_chat_template(settings.chat_template)
    return target


def check_weights(settings: Settings) -> None:
    """Downloads what is missing."""
    checkpoint = settings.engine().checkpoint
    check_sizes(settings).check(checkpoint)
    if not any([checkpoint.find(name) for name in ("tokenizer.json", "tokenizer.model", "vocab.json")]):
        raise ConfigError(f"{settings.model} has no tokenizer files")
