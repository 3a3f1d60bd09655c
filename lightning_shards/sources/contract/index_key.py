"""Under which name a format's indexes are cached. Users keep those, so a built-in format's name never changes."""

import inspect
from typing import Any, NamedTuple


class IndexKey(NamedTuple):
    """What a built-in format's class gives to the name, in its attribute `_index_key`."""

    prefix: str
    """Stands for the class's `scan`. It is not an import path, though it looks like one."""
    options: tuple[str, ...] = ()
    """The constructor's options that are always in the name. Any other is there only when it is not at its default."""


def index_name(source: Any) -> str:
    """A format of the user's own is named after the module of its `scan`."""
    kind = type(source)
    key = declared_beside(kind, "scan", "_index_key")
    prefix = key.prefix if key else kind.scan.__module__
    return f"{prefix}.{kind.__qualname__} {sorted(source.scan_options().items())}"


def keyed_options(source: Any) -> dict[str, Any]:
    """The plain public attributes, less the newer options of built-in formats that were left at their defaults."""
    options = {name: value for name, value in vars(source).items() if name[:1] != "_" and _is_plain(value)}
    options.pop("paths", None)
    for base in type(source).__mro__:
        if (key := vars(base).get("_index_key")) and "__init__" in vars(base):
            for name, parameter in inspect.signature(vars(base)["__init__"]).parameters.items():
                if name in options and name not in key.options and options[name] == parameter.default:
                    del options[name]
    return options


def declared_beside(kind: type, method: str, attribute: str) -> Any:
    """A class attribute, if the class that defines the method has it itself. An override does not inherit it."""
    return vars(next(base for base in kind.__mro__ if method in vars(base))).get(attribute)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | bytes | int | float)
