"""Four real jobs, each beside a tuned loop and the peers that can do it. Run it with `make bench`.

A job is a module. It has `LOADERS`, `make` for its raw files, and what `check.py` needs to judge its batches.
"""

import os

ONLINE = dict(os.environ)  # For the one download, of GPT-2's tokenizer.

# The peers read these when they are imported.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    LITDATA_DISABLE_VERSION_CHECK="1",
)
# As under torchrun. Torch's threads would compete with the workers, and make small operations erratic.
os.environ["OMP_NUM_THREADS"] = "1"
# On Lightning's cloud, these make LitData call its services.
for _name in [name for name in os.environ if name.startswith("LIGHTNING_")]:
    del os.environ[_name]
