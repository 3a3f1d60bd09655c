"""Whether a file's first row is data, although it stands where the header would."""

import re
from collections.abc import Sequence
from functools import partial

is_number = re.compile(r"\s*[+-]?(?:\d++(?:[.,]\d*+)?|\.\d++)(?:[eE][+-]?\d++)?\s*").fullmatch
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None")
"""What programs write for a number that is not there."""
_form_of = partial(re.compile("[0-9]+").sub, "0")


def sign_of_data(first: Sequence[str], rows: Sequence[Sequence[str]]) -> str | None:
    """What makes the first row look like those below it, if anything does."""
    names = [cell.strip() for cell in first]
    below = [cells for row in rows if not _is_repeat(cells := [cell.strip() for cell in row], names)]
    # A wide table's other columns would tell nothing more.
    columns = [(name, [row[at] for row in below if at < len(row)]) for at, name in enumerate(names[:1000])]
    if any(_is_word(name) and _are_numbers(cells) for name, cells in columns) or _are_places(names, below):
        return None
    if number := next(filter(is_number, names), None):
        return f"{number!r:.40} is a number"
    if alike := next((name for name, cells in columns if _are_alike(name, cells)), None):
        return f"{alike!r:.40} differs from the cells below it only in its digits"
    again = next((name for name, cells in columns if name and name in cells), None)
    return again and f"{again!r:.40} comes again in its column"


def _is_repeat(cells: list[str], names: list[str]) -> bool:
    """As `cat` leaves them, perhaps after a byte order mark."""
    return len(names) > 1 and cells[1:] == names[1:] and cells[0].removeprefix("\xef\xbb\xbf").strip('"') == names[0]


def _is_word(name: str) -> bool:
    return name not in MISSING and name.lower() not in ("nan", "inf") and name[0].isalpha()


def _are_numbers(cells: list[str]) -> bool:
    present = [cell for cell in cells if cell not in MISSING]
    return bool(present) and all(map(is_number, present))


def _are_alike(name: str, cells: list[str]) -> bool:
    """As dates and numbered files are."""
    return "0" in (form := _form_of(name)) and len(cells) > 1 and all(_form_of(cell) == form for cell in cells)


def _are_places(names: list[str], below: list[list[str]]) -> bool:
    """pandas calls columns 0, 1, 2 and so on. That shows by its index, or by the fractions in the next row."""
    places = [at for at, name in enumerate(names) if is_number(name)]
    if not places or [names[at] for at in places] != list(map(str, range(len(places)))):
        return False
    if not names[0] and places[0] == 1:
        return len(places) > 1 or all(row and row[0] for row in below)
    return len(places) > 1 and any(all("." in "".join(row[at : at + 1]) for at in places) for row in below[:1])
