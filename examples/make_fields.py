"""Makes up the HDF5 file that fields.yaml reads.

python examples/make_fields.py   # writes sample_data/fields.h5 in the current folder
"""

from pathlib import Path

import h5py
import numpy as np

if __name__ == "__main__":
    before = np.random.default_rng(0).normal(size=(600, 16, 16)).astype(np.float32)
    after = 0.6 * before + 0.1 * sum(np.roll(before, shift, axis) for shift in (-1, 1) for axis in (1, 2))
    Path("sample_data").mkdir(exist_ok=True)
    with h5py.File("sample_data/fields.h5", "w") as file:
        file["grid"] = np.linspace(0, 1, 16)
        for name, values in {"heat/before": before, "heat/after": after}.items():
            file.create_dataset(name, data=values, chunks=(8, 16, 16), compression="gzip")
