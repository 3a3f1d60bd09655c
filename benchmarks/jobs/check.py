"""Whether a loader delivered the job's data.

A job's `keys_of(batch)` checks a batch's form, and gives its count of rows and the values that name its records.
`ids_of(raw, keys)` turns those into numbers below `RECORDS`. `is_real(raw, row)` judges what `last_row(batch)` kept.
"""

import numpy as np

RUN, PARTS = 64, 100


def require_form(array, row_shape, dtype, most_rows):
    if array.shape[1:] != row_shape or array.dtype != dtype or not 0 < len(array) <= most_rows:
        raise ValueError(f"a batch had the shape {array.shape} and the dtype {array.dtype}")
    return array


def check(job, raw, delivery, keys, copies):
    """Raises if the delivery is wrong, and gives its mixing. `raw` holds each record `copies` times."""
    starts = [offset // 4 for _, offset in delivery.epochs]
    epochs = [job.ids_of(raw, some) for some in np.split(np.fromfile(keys, np.int32), starts[1:])]
    for ids in epochs:
        if len(ids) and not 0 <= ids.min() <= ids.max() < job.RECORDS:
            raise ValueError("a record is not in the data")
        if np.bincount(ids, minlength=1).max() > copies:
            raise ValueError("a record came twice in an epoch")
    for ids in epochs[:-1]:
        if len(ids) < job.LEAST_SHARE * job.RECORDS * copies:
            raise ValueError(f"an epoch of {job.RECORDS * copies} records had {len(ids)}")
    if np.mean(np.diff(epochs[0]) == 1) > 0.9:
        raise ValueError("the records were not shuffled")
    if len(epochs) > 1 and np.array_equal(epochs[0][:RUN], epochs[1][:RUN]):
        raise ValueError("two epochs began in the same order")
    if not all(job.is_real(raw, row) for row in delivery.samples):
        raise ValueError("a row differs from the raw files")
    return mixing(epochs[0], job.RECORDS)


def mixing(ids, records):
    """The hundredths of the data that 64 records in a row come from, as a share of a uniform shuffle's."""
    parts = np.sort(ids[: len(ids) // RUN * RUN].reshape(-1, RUN).astype(np.int64) * PARTS // records)
    distinct = 1 + np.count_nonzero(np.diff(parts), axis=1).mean()
    return float(distinct / (PARTS * (1 - (1 - 1 / PARTS) ** RUN)))
