"""254 MB of JSONL records of 650 bytes go through GPT-2's tokenizer into int64 batches of 32 rows of 1,024."""

import functools
import itertools
import json
import os
import random
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import torch
from tokenizers import Tokenizer

from benchmarks.data import _chunks
from lightning_shards import Packing, ShardedDataModule

from . import ONLINE, loaders
from .check import require_form
from .loaders import DEFAULT, EVERY, NONE

LENGTH, BATCH, FILES, PER_FILE = 1024, 32, 64, 6100
RECORDS = FILES * PER_FILE
TITLE, UNIT, SCALE = "Text", "million tokens a second", LENGTH / 1e6
LEAST_SHARE = 0.98  # Loaders drop what does not fill a row, and a number that a row's end cuts is not read.
LEFT_OUT = {
    "WebDataset": "it would need a tar member for each record of 650 bytes, and has no packing",
    "SPDL": "it has no reader or packing for text, so its pipeline would run the tuned loop's code",
}
LOADERS = loaders.Loaders()
_MARK, _AT_ONCE = 2, 1000  # The token of "#", and the records in a call of the tokenizer.
_DOWNLOAD = "import sys, tokenizers; tokenizers.Tokenizer.from_pretrained('openai-community/gpt2').save(sys.argv[1])"
_decode = msgspec.json.Decoder().decode


def make(raw):
    """A text begins with "#" and its number, as three digits of base 100. Each of those is one token."""
    subprocess.run([sys.executable, "-c", _DOWNLOAD, raw.parent / "tokenizer.json"], check=True, env=ONLINE)
    records = itertools.chain.from_iterable(_chunks(RECORDS, False, list))
    for number in range(FILES):
        with open(raw / f"{number:02}.jsonl", "w") as file:
            for i, label, text in itertools.islice(records, PER_FILE):
                text = f"# {i // 10_000} {i // 100 % 100} {i % 100} {text[:-10]}"
                print(json.dumps({"id": i, "label": label, "text": text}), file=file)


def rows_in(raw):
    """Estimated from one file."""
    return FILES * len(_tokens(_tokenizer(raw), _texts(raw / "00.jsonl"))) / LENGTH


@functools.cache
def _tokenizer(raw):
    return Tokenizer.from_file(str(raw.parent / "tokenizer.json"))


def _texts(path):
    return [_decode(line)["text"] for line in Path(path).read_bytes().splitlines()]


def _ids(tokenizer, texts):
    return [one.ids for one in tokenizer.encode_batch_fast(texts)]


def _tokens(tokenizer, texts, dtype=np.int64):
    return np.fromiter(itertools.chain.from_iterable(_ids(tokenizer, texts)), dtype)


def keys_of(batch):
    rows = require_form(batch.numpy(), (LENGTH,), np.int64, BATCH)
    marks = np.flatnonzero(rows == _MARK)
    return len(rows), rows.take(marks[marks % LENGTH < LENGTH - 3, None] + [1, 2, 3])


def ids_of(raw, keys):
    digits = np.full(_tokenizer(raw).get_vocab_size(), RECORDS)
    digits[[_tokenizer(raw).encode(f" {digit}").ids[0] for digit in range(100)]] = range(100)
    return digits[keys].reshape(-1, 3) @ [10_000, 100, 1]


def last_row(batch):
    return batch[-1].numpy().copy()


def is_real(raw, row):
    """Each record that begins in the row has its own tokens, up to its end or the row's."""
    marks = np.flatnonzero(row[:-3] == _MARK)
    for mark in marks:
        file, line = divmod(ids_of(raw, row[mark + 1 : mark + 4])[0], PER_FILE)
        text = _decode((raw / f"{file:02}.jsonl").read_bytes().split(b"\n", line + 1)[line])["text"]
        expected = _tokenizer(raw).encode(text).ids[: LENGTH - mark]
        if row[mark : mark + len(expected)].tolist() != expected:
            return False
    return len(marks) > 0


def _cut(pieces):
    """Batches of full rows, from arrays of tokens."""
    held = np.zeros(0, np.int64)
    for tokens in pieces:
        held = np.concatenate([held, tokens])
        whole = len(held) - len(held) % (BATCH * LENGTH)
        yield from torch.from_numpy(held[:whole]).reshape(-1, BATCH, LENGTH)
        held = held[whole:]


def _packed_epochs(kind, source, cache):
    packing = Packing(LENGTH, too_long="split")
    for batches in loaders.our_epochs(kind, source, cache, batch_size=BATCH, batching=packing):
        yield (batch["input_ids"] for batch in batches)


@LOADERS.add("ours", "lightning_shards", [DEFAULT])
def ours(raw, cache, workers):
    """`transform_batch` with `Packing(1024, too_long="split")`, which also makes position and segment ids."""
    tokenizer = _tokenizer(raw)

    class Text(ShardedDataModule):
        def transform_batch(self, columns, split):
            return {"input_ids": _ids(tokenizer, columns["text"])}

    return _packed_epochs(Text, raw, cache)


def _tokens_of_record(raw, record):
    return _tokens(_tokenizer(raw), [record["text"]], np.uint16)


def _cached_epochs(raw, folder):
    from lightning_shards import Cached

    return _packed_epochs(ShardedDataModule, Cached(raw, functools.partial(_tokens_of_record, raw)), folder)


def _to_cache(raw, folder):
    with closing(_cached_epochs(raw, folder)) as epochs:
        next(next(epochs))


@LOADERS.add("ours-cached", "lightning_shards, tokenised first", [DEFAULT], convert=_to_cache)
def ours_cached(folder, cache, workers):
    """`Cached` keeps each record's tokens as uint16, and the same `Packing` follows. The conversion is the wait for the
    first batch, with an empty `cache_dir`."""
    return _cached_epochs(folder.with_name("raw"), folder)


@LOADERS.add("loop", "Tuned loop", [NONE])
def tuned_loop(raw, cache, workers):
    """Shuffles the files and each file's lines, tokenises 1,000 at a time on both cores, and cuts rows."""
    tokenizer = _tokenizer(raw)

    def pieces(draw):
        for path in draw.sample(loaders.paths_in(raw), FILES):
            draw.shuffle(texts := _texts(path))
            yield from (_tokens(tokenizer, texts[at : at + _AT_ONCE]) for at in range(0, PER_FILE, _AT_ONCE))

    return (_cut(pieces(random.Random(epoch))) for epoch in itertools.count())


class _Lines:
    def __init__(self, raw):
        self.files, self.starts = [], []
        for path in sorted(raw.iterdir()):
            self.files.append(os.open(path, os.O_RDONLY))
            self.starts.append(np.r_[0, 1 + np.flatnonzero(np.fromfile(path, np.uint8) == ord("\n"))])

    def __len__(self):
        return RECORDS

    def __getitem__(self, number):
        file, line = divmod(number, PER_FILE)
        start, stop = self.starts[file][line : line + 2].tolist()
        return _decode(os.pread(self.files[file], stop - start, start))["text"]


@LOADERS.add("dataloader", "DataLoader")
def dataloader(raw, cache, workers):
    """A map-style dataset of line offsets. `collate_fn` tokenises 1,000 records, and the main process cuts rows."""
    options = {"batch_size": _AT_ONCE, "shuffle": True, "collate_fn": functools.partial(_tokens, _tokenizer(raw))}
    return (_cut(pieces) for pieces in loaders.torch_epochs(_Lines(raw), workers, **options))


def _rows_of(table, raw):
    import pyarrow as pa

    tokens = _tokens(_tokenizer(raw), table["text"].to_pylist(), np.uint16)
    return pa.table({"tokens": pa.FixedSizeListArray.from_arrays(tokens[: len(tokens) // LENGTH * LENGTH], LENGTH)})


def _hf_rows(dataset, raw, **options):
    options |= {"batched": True, "remove_columns": ["id", "label", "text"], "fn_kwargs": {"raw": raw}}
    return dataset.with_format("arrow").map(_rows_of, **options)


@LOADERS.add("hf-streaming", "Hugging Face, streaming")
def hugging_face_streaming(raw, cache, workers):
    """In the Arrow format: `shuffle` mixes 10,000 records, and a batched `map` tokenises 1,000 and cuts rows."""
    _tokenizer(raw)
    records = loaders.hf_load("json", raw, cache, streaming=True).with_format("arrow")
    rows = _hf_rows(records.shuffle(seed=0, buffer_size=10_000), raw)
    widen = functools.partial(loaders.widened_tokens, LENGTH)
    return loaders.torch_epochs(rows.batch(BATCH), workers, batch_size=None, collate_fn=widen)


def _to_arrow(raw, folder):
    dataset = loaders.hf_load("json", raw, folder / "cache")
    _hf_rows(dataset, raw, num_proc=2, cache_file_name=str(folder / "rows.arrow"))


@LOADERS.add("hf", "Hugging Face, tokenised first", convert=_to_arrow)
def hugging_face(folder, cache, workers):
    """The same `map` with `num_proc=2` writes uint16 rows. They are memory-mapped, and read with a `BatchSampler`."""
    return loaders.hf_token_epochs(folder, workers, LENGTH, BATCH)


def _tokenised(path):
    texts, tokenizer = _texts(path), _tokenizer(Path(path).parent)
    for at in range(0, len(texts), _AT_ONCE):
        yield torch.from_numpy(_tokens(tokenizer, texts[at : at + _AT_ONCE], np.uint16))


def _to_litdata(raw, folder):
    loaders.litdata_convert(_tokenised, loaders.paths_in(raw), folder, 16_384 * LENGTH)


@LOADERS.add("litdata", "LitData, tokenised first", convert=_to_litdata)
def litdata(folder, cache, workers):
    """`optimize` tokenises 1,000 records at a time into chunks of 34 MB of uint16, read with `TokensLoader`."""
    return loaders.litdata_token_epochs(folder, workers, LENGTH, BATCH)


@LOADERS.add("zephon", "Zephon", EVERY)
def zephon(raw, cache, workers):
    """Fetches of 1,024 records, `tokenize`, `pack_flat(algorithm="wrap")` and `to_training`. Files and each file's
    records are shuffled. Its tokenizer is the same call as the others', and adds no special tokens or mask."""
    tokenizer = _tokenizer(raw)

    def tokenise(texts, **options):
        return {"input_ids": _ids(tokenizer, texts)}

    def stages(pipeline, parallelism):
        options = {"add_attention_mask": False, "special_tokens": "none", "parallelism": parallelism}
        pipeline = pipeline.tokenize(tokenise, field="text", **options)
        return pipeline.pack_flat(LENGTH, algorithm="wrap", emit_positions=False, parallelism=1).batch(BATCH)

    for batches in loaders.zephon_epochs(raw, cache, workers, stages, fetch=1024):
        yield (batch.to_training()["input_ids"] for batch in batches)
