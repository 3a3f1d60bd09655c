"""From pyarrow's errors to ones that name the file. Needs pyarrow."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from ...errors import DataError
from ...storage.stored import StoredFile


@contextmanager
def explained(stored: StoredFile, place: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise DataError(
            f"{stored.name}: {place} needs more memory than this process can get. It may hold a huge record, or "
            "values that repeat a long string. Leave such a column out with columns=[...], or allow more memory."
        ) from error
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(
            f"{stored.name}: {place} cannot be read ({str(error).strip()}). If the file is corrupt, copy or download "
            "it again."
        ) from error
