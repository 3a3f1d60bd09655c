"""How the programs are run, with documented methods only, and how their results are written down."""

import hashlib
import json
import tarfile
from pathlib import Path

from lightning_shards import ShardedDataModule
from tests.ranks import Evaluates, make_trainer

HERE = Path(__file__).absolute().parent
# Ranks and workers. All the programs have a length, so their ranks need not talk, and can run one after another.
SAVED_ON, ANOTHER = (2, 2), (3, 0)
# An index belongs to an absolute path. This one is the same on every Linux machine.
FIXED_FOLDER = Path("/proc/self/cwd")
CACHED = "arrow stream", "deflated zip", "json field", "paragraphs", "csv with escapechar", "holdouts by group"


def extract_data(folder):
    with tarfile.open(HERE / "data.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder


def digest(value):
    return hashlib.md5(json.dumps(value).encode()).hexdigest()[:16]


def loaders_of(program, cache_dir, topology, state=None):
    """Of a new DataModule, which knows nothing but the state."""
    data = program()
    data.cache_dir, (world_size, data.num_workers) = cache_dir, topology
    for rank in range(world_size):
        loader = data.loader("train", rank=rank, world_size=world_size)
        if state is not None:
            loader.load_state_dict(state)
        try:
            yield loader
        finally:
            loader.close()


def steps_of(loader):
    """The rest of the epoch."""
    found = []
    for number, batch in enumerate(loader, loader.state_dict()["done"]):
        info = loader.batch_info(number)
        found.append("padding" if info.is_padding else [info.ids, batch])
    return found


def first_pass(program, cache_dir):
    return digest([steps_of(loader) for loader in loaders_of(program, cache_dir, (1, 0))])


def following(program, cache_dir, state, topology):
    """The rest of the state's epoch. If nothing is left of it, the next one."""
    return digest([steps_of(one) or steps_of(one) for one in loaders_of(program, cache_dir, topology, state)])


def following_on_both(program, cache_dir, state):
    return {
        "on the same topology": following(program, cache_dir, state, SAVED_ON),
        "on 3 ranks": following(program, cache_dir, state, ANOTHER),
    }


def sides_of(program, cache_dir, splits, state=None):
    """The number of records on each side, and a digest of which they are. For training, those that are left."""
    data, found = program(), {}
    data.cache_dir = cache_dir
    if state is not None:
        data.load_state_dict(state)
    for split in splits:
        loader = data.loader(split)
        if split == "train" and state is not None:
            loader.load_state_dict(state)
        steps = steps_of(loader) or steps_of(loader)
        records = sorted(record for ids, batch in steps for record in zip(ids, batch, strict=True))
        found[split] = [len(records), digest(records)]
    return found


def trained_data(folder):
    return ShardedDataModule(folder / "parts", val=0.1, batch_size=32, seed=7, shuffle_buffer="16KB")


def resumed_fit(folder):
    model = Evaluates()
    make_trainer(max_epochs=3).fit(model, trained_data(folder), ckpt_path=HERE / "trainer.ckpt", weights_only=True)
    return {
        "steps": digest([[step[key] for key in ("epoch", "batch_idx", "ids")] for step in model.steps]),
        "validations": [[one["epoch"], one["step"], digest(one["seen"])] for one in model.validations],
    }


def validated(folder):
    model, options = Evaluates(), {"ckpt_path": HERE / "trainer.ckpt", "weights_only": True, "verbose": False}
    make_trainer().validate(model, trained_data(folder), **options)
    return [number for _, number in model.seen]
