"""Plain values, arrays and tensors as text, which any checkpoint can hold and which is read without unpickling."""

import io
import json
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from .errors import OptionError

_AS_THEY_ARE = {type(None), bool, int, float, str}
_FROM_JSON: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": lambda both: dict(zip(*both, strict=True)),
    "Counter": lambda both: Counter(dict(zip(*both, strict=True))),
    "bytes": b64decode,
    "scalar": lambda both: np.frombuffer(b64decode(both[1]), both[0])[0],
    "array": lambda text: np.load(io.BytesIO(b64decode(text)), allow_pickle=False),
    "tensor": lambda text: torch.load(io.BytesIO(b64decode(text)), weights_only=True),
}


def to_text(value: Any, name: str) -> str:
    """`name` is what an error calls the value."""
    return json.dumps(_to_json(value, name), separators=(",", ":"))


@torch.inference_mode(False)
def from_text(text: str) -> Any:
    """Its tensors can be trained with, even if an evaluation asked for them first."""
    return json.loads(text, object_pairs_hook=lambda pairs: _FROM_JSON[pairs[0][0]](pairs[0][1]))


def _to_json(value: Any, name: str) -> Any:
    kind = type(value)
    if kind in _AS_THEY_ARE or kind is np.str_:
        return value
    if kind in (list, tuple, set, frozenset):
        items = [_to_json(item, f"an item of {name}") for item in value]
        return items if kind is list else {kind.__name__: items}
    if isinstance(value, Mapping):
        keys = [_to_json(key, f"a key of {name}") for key in value]
        items = [_to_json(item, f"{name}[{key!r}]") for key, item in value.items()]
        return {"Counter" if kind is Counter else "dict": [keys, items]}
    if isinstance(value, bytes):
        return {"bytes": b64encode(value).decode()}
    if isinstance(value, np.generic) and kind is not np.void:
        return {"scalar": [value.dtype.str, b64encode(value.tobytes()).decode()]}
    file = io.BytesIO()
    if kind is np.ndarray and not value.dtype.hasobject:
        np.save(file, value, allow_pickle=False)
    elif isinstance(value, torch.Tensor):
        # A view would take all of its base along.
        torch.save(value.detach().cpu().clone(), file)
    else:
        raise OptionError(
            f"A checkpoint cannot hold {name}, which is {'an array of objects' if kind is np.ndarray else kind}. Use "
            "numbers, text, NumPy arrays and tensors, in lists, tuples, sets and dicts: a scaler's mean_ and scale_ "
            "in place of the scaler, or array.tolist()."
        )
    return {"array" if kind is np.ndarray else "tensor": b64encode(file.getvalue()).decode()}
