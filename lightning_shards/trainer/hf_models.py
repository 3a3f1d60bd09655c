"""Some Hugging Face models take a pack with no error, and yet let each document see those before it."""

import inspect
import sys
import warnings
from typing import Any

from packaging.version import Version
from torch.nn import Module

# In a config's `layer_types`. These layers mix neighbouring tokens in a way that no attention mask stops.
_UNMASKED = "linear_attention", "mamba", "conv", "hybrid", "compressed"
_RIGHT_FROM_VERSION_5 = "opt", "falcon", "stablelm", "gptj", "gpt_neo", "gpt_oss"


def warn_of_joined_documents(module: Module) -> None:
    """Looks at the causal models in a module, and calls none: under FSDP a call would need all ranks."""
    transformers = sys.modules.get("transformers")
    if transformers is None:
        return
    for model in module.modules():
        # Not a subclass, whose `forward` may only pass its arguments on.
        kind = next((kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.")), Module)
        is_causal = kind.__name__.endswith(("ForCausalLM", "LMHeadModel"))
        if is_causal and (cause := _cause(kind, model.config, transformers.__version__)):
            warnings.warn(
                f'{kind.__name__} {cause}, so with Packing(..., style="hf") a document can see those before it in its '
                "row. To keep them apart, use TokenBudget.",
                stacklevel=1,
            )


def _cause(kind: type[Module], config: Any, version: str) -> str | None:
    if "position_ids" not in inspect.signature(kind.forward).parameters:
        return "takes no position_ids"
    for layer in getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ():
        if any(word in layer for word in _UNMASKED):
            return f"has {layer} layers, which ignore position_ids"
    if config.model_type in _RIGHT_FROM_VERSION_5 and Version(version).major < 5:
        return f"builds no mask from position_ids in transformers {version}"
    return None
