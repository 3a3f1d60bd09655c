"""A reading of the data that a program may mean, and more likely does not."""

from typing import NamedTuple


class Doubt(NamedTuple):
    kind: str
    """Of the doubts of one kind about one source, only the first is shown, with the number of the others."""
    text: str
    """Whole sentences that name the file, the doubt, and the option that settles it either way."""
