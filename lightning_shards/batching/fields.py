"""The fields of a sample beside its tokens: which of them have a value for each token, and what pads those."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import torch

from ..base.errors import OptionError
from .collate import CollateError

# What torch's losses and Hugging Face's models leave out.
IGNORED_LABEL = -100
_TARGETS = {"label", "labels", "tag", "tags", "target", "targets", "class", "classes", "y"}
_OFF_AT_ZERO = {"input", "mask", "masks", "weight", "weights"}
_INPUTS = {"id", "ids", "positions", "types", "segments"}
_ALWAYS_PER_TOKEN = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
_NO_TOKENS = {"type", "position", "segment", "word", "label", "tag", "class"}
# As transformers and TRL name them.
LOSS_MASKS = "assistant_masks", "completion_mask"
BESIDE_TOKENS = ("attention_mask", "token_type_ids", "position_ids", *LOSS_MASKS)
# The check for a dict is much quicker than that for the abstract class.
MAPPINGS = (dict, Mapping)

Shape = dict[str, int]
"""The length of each list, array and tensor in a sample. Those in nested dicts have names such as "chosen.labels"."""


def length_of(value: Any) -> int:
    return len(value) if isinstance(value, list) or getattr(value, "ndim", 0) > 0 else -1


def shape_of(sample: Mapping[Any, Any], within: str = "") -> Shape:
    shape = {}
    for key, value in sample.items():
        if (length := length_of(value)) >= 0:
            shape[f"{within}{key}"] = length
        elif isinstance(value, MAPPINGS):
            shape |= shape_of(value, f"{within}{key}.")
    return shape


@lru_cache(256)
def may_be_tokens(name: str) -> bool:
    name = name.rpartition(".")[2]
    return name.endswith("input_ids") or (f"_{name}".endswith("_ids") and not _words(name) & _NO_TOKENS)


def token_fields(names: Collection[str]) -> list[str]:
    """Those that count in a sample's length whatever their own lengths are."""
    if "input_ids" in names:
        return ["input_ids"]
    return [name for name in names if name.endswith("input_ids")] or list(filter(may_be_tokens, names))


@lru_cache(256)
def tokens_beside(name: str) -> str | None:
    """The field that this one describes, if its name says so."""
    return next((f"{name.removesuffix(end)}input_ids" for end in BESIDE_TOKENS if name.endswith(end)), None)


class Widths(int):
    """The length of a sample with several ragged fields. It is their sum, and knows its parts."""

    fields: Shape

    @classmethod
    def of(cls, fields: Shape) -> Self:
        widths = cls(sum(fields.values()))
        widths.fields = fields
        return widths


def widths_of(length: int) -> Shape:
    return length.fields if isinstance(length, Widths) else {"input_ids": length}


def widest(lengths: Iterable[int]) -> Widths:
    """A row of the batch that these samples make."""
    most: Shape = {}
    for length in lengths:
        for name, width in widths_of(length).items():
            most[name] = max(width, most.get(name, 0))
    return Widths.of(most)


def padded_size(lengths: list[int]) -> float:
    return len(lengths) * (widest(lengths) if Widths in map(type, lengths) else max(lengths))


class Habit(NamedTuple):
    """How long a field is throughout a fixed sample of the data. If it has neither, its length is its own."""

    as_long_as: str | None
    always: int | None


class FieldKinds:
    """One sample cannot tell: three class labels beside three tokens look like a label for each token."""

    def __init__(self, find_shapes: Callable[[], Sequence[Shape]] = tuple) -> None:
        """`find_shapes` gives those of a fixed sample of the data, or none if the data has no index."""
        self._find_shapes = find_shapes
        self._per_token: dict[str, bool] = dict.fromkeys((*_ALWAYS_PER_TOKEN, *LOSS_MASKS), True)
        self._habits: dict[str, Habit | None] = {}

    @cached_property
    def _shapes(self) -> Sequence[Shape]:
        return self._find_shapes()

    def habit_of(self, name: str) -> Habit | None:
        """None if the sample does not have the field."""
        if name not in self._habits:
            habit = None
            if shapes := [shape for shape in self._shapes if name in shape]:
                # Of fields that are always equally long, the first in this order stands for all.
                order = [*token_fields(shapes[0]), *sorted(shapes[0], key=lambda one: (not may_be_tokens(one), one))]
                alike = next(one for one in order if all(shape.get(one) == shape[name] for shape in shapes))
                lengths = {shape[name] for shape in shapes}
                habit = Habit(None if alike == name else alike, lengths.pop() if len(lengths) == 1 else None)
            self._habits[name] = habit
        return self._habits[name]

    def is_per_token(self, key: str, fits: bool, is_proof: bool = False) -> bool:
        """`fits` says if the values in hand are as long as their tokens, and `is_proof` if at several lengths."""
        if key not in self._per_token:
            shapes = self._shapes if fits and not is_proof else ()
            self._per_token[key] = fits and all(one[key] == one.get("input_ids") for one in shapes if key in one)
        if self._per_token[key] and not fits:
            raise CollateError(
                f'sample[{key!r}] has a value for each of the "input_ids" in some samples, and not in others. Mend it '
                "in `transform`. If it belongs to the sample as a whole, return it as a tuple."
            )
        return self._per_token[key]


@lru_cache(256)
def is_target(key: str) -> bool:
    words = _words(key)
    return bool(words & _TARGETS) and not words & _OFF_AT_ZERO


def filler_of(key: str, values: torch.Tensor, given: Mapping[str, float]) -> float:
    """Whole numbers under a name that says nothing may be classes, and 0 would then be one of them."""
    if key in given:
        return given[key]
    if is_target(key):
        return IGNORED_LABEL
    if values.dtype is torch.int64 and values.ndim == 1 and len(values) and not _words(key) & (_OFF_AT_ZERO | _INPUTS):
        raise OptionError(
            f"sample[{key!r}] has whole numbers, and its name does not tell what to pad it with. Give Pad, "
            f"TokenBudget or Packing pad_values={{{key!r}: -100}} if they are targets, and else {{{key!r}: 0}}."
        )
    return 0


def _words(key: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", str(key))}


def with_masked_labels(batch: dict[Any, Any]) -> dict[Any, Any]:
    """Where a mask says which tokens to learn, the others' "labels" are ignored. Other kinds of labels stay."""
    for name, mask in list(batch.items()):
        for prefix in (name.removesuffix(end) for end in LOSS_MASKS if str(name).endswith(end)):
            tokens: Any = batch.get(f"{prefix}input_ids")
            labels = batch.get(f"{prefix}labels", tokens)
            if all(isinstance(one, torch.Tensor) and one.shape == mask.shape for one in (mask, tokens, labels)):
                batch[f"{prefix}labels"] = labels.masked_fill(mask == 0, IGNORED_LABEL)
    return batch


def has_no_label(batch: Any) -> bool:
    """The first of a row may be one, since a causal model shifts it out."""
    for value in batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ():
        if not isinstance(value, torch.Tensor):
            if isinstance(batch, list):
                return False  # A list of texts may be long.
        elif value.dtype is torch.int64 and value.is_cpu and value.layout is torch.strided and not value.is_nested:
            labels = value.numpy()
            labels = labels[..., 1:] if labels.ndim > 1 and labels.shape[-1] > 1 else labels
            if labels.size and labels.flat[0] == IGNORED_LABEL and (labels == IGNORED_LABEL).all():
                return True
    return False
