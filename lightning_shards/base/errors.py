"""The errors that this package raises. Each message says what happened, where, and what to do."""

import re

START_AFRESH = "To keep the weights and start the data afresh, pass restore_position=False."

# What a terminal obeys and does not show, and the stand-ins for bytes of a file name that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """As one line that stays text on a terminal, whatever a file is called."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class ShardsError(Exception):
    """The base class of this package's errors. The message says what happened, where, and what to do.

    An exception from your own hook is not turned into one. It keeps its type, and gains a note that names the record.

    Example:
        >>> try:
        ...     ShardedDataModule("train.jsonl", batch_size=0)
        ... except ShardsError as error:
        ...     print(error)
        batch_size must be a whole number of at least 1, not 0.
    """


class _OneLineError(ShardsError):
    def __str__(self) -> str:
        return printable(super().__str__())


class OptionError(_OneLineError, ValueError):
    """An option, or a combination of options, cannot work."""


class DataError(_OneLineError):
    """A file is missing, unreadable, malformed or has changed."""


class BadRecord(_OneLineError):
    r"""Raise it in a hook to mark the record as bad, with a message or the original exception as its argument.

    It works in `keep`, `transform_batch`, `transform` and `sample_length`, and not in `collate`. By default it stops
    the run and names the record. With `on_error="skip"` or "shrink", the record is left out with a warning. No other
    exception from a hook is ever skipped.

    Example:
        >>> _ = Path("numbers.txt").write_text("1\ntwo\n3\n")
        >>> class Numbers(ShardedDataModule):
        ...     def transform(self, record, split):
        ...         if not record.isdigit():
        ...             raise BadRecord("not a number")
        ...         return int(record)
        >>> list(Numbers("numbers.txt", on_error="skip", shuffle=False).loader("train"))  # warns of line 2
        [tensor([1, 3])]
    """


class BadValuesError(ValueError):
    """Some of the records in a `Rows` cannot be converted. The stages turn it into a `DataError`, or skip them."""

    def __init__(self, causes: dict[int, Exception]) -> None:
        super().__init__(causes)
        self.causes = causes
        """By row."""

    def __str__(self) -> str:
        return str(next(iter(self.causes.values())))


class ResumeError(_OneLineError):
    """A saved position does not fit the data or the options."""


def cause_of(error: Exception) -> str:
    """Why a record could not be decoded, as a sentence. A plain `ValueError` is a source's own wording."""
    cause = str(error) if type(error) in (ValueError, BadValuesError, BadRecord) else f"{type(error).__name__}: {error}"
    return f"{cause.rstrip('.') or type(error).__name__}."
