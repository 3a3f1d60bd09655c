"""What follows from the list of formats."""

import inspect

from ..contract import FileSource, PathSource
from . import formats

FORMATS: dict[str, type[PathSource]] = {
    kind._short_name or kind.__name__.lower(): kind  # noqa: SLF001 - not for users
    for kind in vars(formats).values()
    if isinstance(kind, type) and issubclass(kind, PathSource)
}
"""By the name that the command knows each by."""


def options_of(kind: type) -> dict[str, bool]:
    """A format's options, with those that it passes on to its bases, and whether each must be given."""
    constructors = (vars(base)["__init__"] for base in kind.__mro__[::-1] if "__init__" in vars(base))
    options: dict[str, bool] = {}
    for constructor in constructors:
        parameters = list(inspect.signature(constructor).parameters.values())[2:]
        passed_on = options if any(one.kind == one.VAR_KEYWORD for one in parameters) else {}
        options = passed_on | {one.name: one.default is one.empty for one in parameters if one.kind != one.VAR_KEYWORD}
    return options


FILE_FORMATS = [kind for kind in FORMATS.values() if issubclass(kind, FileSource)]
# An extension cannot choose a format that needs an option, such as the length of a record of tokens.
BY_SUFFIX = {suffix: kind for kind in FILE_FORMATS if not any(options_of(kind).values()) for suffix in kind.suffixes}
