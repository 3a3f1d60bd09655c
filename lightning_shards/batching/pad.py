"""The batches that there are without `batching`, padded."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from ..base.checks import check_choice
from ..contract import Rows
from ..plan import Group
from .policy import Batching, ByCount, Policy, check_pad_values, policy_of
from .sequences import Padding, collate_padded


@dataclass(frozen=True)
class Pad(Batching):
    r"""For `batching=`: pads each batch to its longest sample, and changes nothing else.

    Batches have `batch_size` samples in the usual order, so the loader keeps its length, and checkpoints are the same
    as without it. A sample is a list, array or tensor, or a dict of those, and is padded as `TokenBudget` does it.

    Args:
        pad_id: The token that pads `input_ids`. None means the pad id of the LightningModule's Hugging Face model, or
            else 0.
        padding_side: Where the padding goes. None means "left" when a causal Hugging Face model predicts, since
            generation continues from the end of each row, and else "right". A call that does not fit is refused.
        pad_values: What pads other fields, by name. By default, targets such as "labels" and "ner_tags" get -100, and
            masks and weights get 0.

    Example:
        >>> _ = Path("tokens.jsonl").write_text("[1]\n[2, 2, 2]\n[3, 3]\n")
        >>> loader = ShardedDataModule(val="tokens.jsonl", batch_size=2, batching=Pad()).loader("val")
        >>> len(loader), [batch["input_ids"].tolist() for batch in loader]
        (2, [[[1, 0, 0], [2, 2, 2]], [[3, 3]]])
    """

    pad_id: int | None = None
    _: KW_ONLY
    padding_side: Literal["right", "left"] | None = None
    pad_values: dict[str, int | float] | None = field(default=None, hash=False)

    by_length = False

    def __post_init__(self) -> None:
        check_pad_values(self.pad_values)
        if self.padding_side is not None:
            check_choice("padding_side", self.padding_side, "right", "left")


class _PadPolicy(ByCount):
    pads_fields = True

    def __init__(self, options: Pad, batch_size: int) -> None:
        super().__init__(batch_size)
        self._options = options

    def collate(self, samples: list[Any]) -> Any:
        options = self._options
        padding = Padding(options.pad_id, options.use.pad_ids, options.pad_values or {})
        return collate_padded(samples, padding, options.padding_side, options.use.generates, self.kinds)

    def collate_rows(self, rows: Rows, group: Group) -> Any:
        return self.collate(rows.records())


@policy_of.register
def _pad_policy(options: Pad, batch_size: int) -> Policy:
    return _PadPolicy(options, batch_size)
