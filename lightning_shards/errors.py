"""The errors that this package raises. Each message says what happened, where, and what to do."""

START_AFRESH = "To keep the weights and start the data afresh, pass restore_position=False."


class ShardsError(Exception):
    """The base of every error raised by `lightning_shards`."""


class OptionError(ShardsError, ValueError):
    """An option, or a combination of options, cannot work."""


class DataError(ShardsError):
    """A file is missing, unreadable, malformed or has changed."""


class BadValuesError(ValueError):
    """Some of the records in a `Rows` cannot be converted. The stages turn it into a `DataError`, or skip them."""

    def __init__(self, causes: dict[int, Exception]) -> None:
        super().__init__(causes)
        self.causes = causes
        """By row."""

    def __str__(self) -> str:
        return str(next(iter(self.causes.values())))


class ResumeError(ShardsError):
    """A saved position does not fit the data or the options."""


def cause_of(error: Exception) -> str:
    """Why a record could not be decoded, as a sentence. A plain `ValueError` is a source's own wording."""
    cause = str(error) if type(error) in (ValueError, BadValuesError) else f"{type(error).__name__}: {error}"
    return f"{cause.rstrip('.')}."
