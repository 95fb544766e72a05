"""From a folder or a hub name to an OpenVLA policy. The small files are checked before the weights."""

import fnmatch

from foretell.api.errors import ModelError
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.vla.actions import ActionSpace
from foretell.vla.openvla.lora import Adapter
from foretell.vla.openvla.policy import OpenVLA
from foretell.vla.openvla.refusals import ADAPTER, refuse_oft, refuse_others
from foretell.vla.openvla.source import Source
from foretell.vla.openvla.statistics import action_spaces
from foretell.vla.policy import Policy

_STATISTICS, _PROCESSOR = "dataset_statistics.json", "preprocessor_config.json"


def load_openvla(name: str, backend: Backend) -> Policy:
    own = base = Source(name)
    adapter = None
    if ADAPTER in own.files and not fnmatch.filter(own.files, "model*.safetensors"):
        refuse_oft(own)
        adapter = Adapter(own)
        try:
            refuse_others(base := Source(adapter.base))
        except ModelError as error:
            raise ModelError(f"base_model_name_or_path of the adapter {name}: {error}") from error
    else:
        refuse_others(own)
    spaces = _spaces(own if _STATISTICS in own.files else base)
    processor = (own if _PROCESSOR in own.files else base).json(_PROCESSOR)
    checkpoint = Checkpoint(base.name)
    tokenizer = checkpoint.tokenizer(split_special_tokens=True)
    return OpenVLA(
        adapter.merge(checkpoint) if adapter else checkpoint, tokenizer, processor, spaces, backend
    )


def _spaces(source: Source) -> dict[str, ActionSpace]:
    """A fine-tune's config.json still has the statistics of the model that it started from."""
    if _STATISTICS in source.files:
        return action_spaces(source.json(_STATISTICS), f"{_STATISTICS} of {source.name}")
    return action_spaces(source.json("config.json").get("norm_stats"), f"config.json of {source.name}")
