"""JSONL records of 650 bytes, through GPT-2's tokenizer, to batches of 32 rows of 1,024 tokens."""

import itertools
import json
import random
import subprocess
import sys

import msgspec
import numpy as np
import torch
from tokenizers import Tokenizer
from torch.utils.data import DataLoader

from benchmarks.data import _chunks

LENGTH, BATCH, FILES, RECORDS = 1024, 32, 8, 4000
UNIT = "tokens"
_DOWNLOAD = "import sys, tokenizers; tokenizers.Tokenizer.from_pretrained('openai-community/gpt2').save(sys.argv[1])"


def make(folder, environment):
    """`environment` is one in which the Hub may be asked for the tokenizer."""
    folder.mkdir()
    subprocess.run([sys.executable, "-c", _DOWNLOAD, folder.with_suffix(".tokenizer")], check=True, env=environment)
    records = list(itertools.chain.from_iterable(_chunks(FILES * RECORDS, False, list)))
    for number in range(FILES):
        lines = (json.dumps({"id": i, "label": label, "text": text}) for i, label, text in records[number::FILES])
        (folder / f"{number}.jsonl").write_text("\n".join(lines) + "\n")
    encodings = _tokenizer(folder).encode_batch_fast([text for _, _, text in records])
    folder.with_suffix(".tokens").write_text(str(sum(map(len, encodings))))


def summarize(batch):
    tokens = batch["input_ids"].numpy()
    if tokens.shape[1] != LENGTH or tokens.dtype != np.int64:
        raise ValueError("a batch had the wrong form")
    return np.count_nonzero(tokens)  # The texts have no "!", which is token 0, so this leaves out only padding.


def count(folder, summaries):
    """The loops that cut rows lose what does not fill one: Hugging Face's recipe does so for each 1,000 records."""
    tokens, expected = sum(summaries), int(folder.with_suffix(".tokens").read_text())
    if not 0.99 * expected <= tokens <= expected:
        raise ValueError(f"an epoch of {expected} tokens had {tokens}")
    return tokens


def _tokenizer(folder):
    return Tokenizer.from_file(str(folder.with_suffix(".tokenizer")))


def tuned_loop(folder, cache):
    """Shuffles each file's lines, tokenises 1,000 at a time, and cuts rows across documents."""
    tokenizer, decode = _tokenizer(folder), msgspec.json.Decoder().decode

    def batches(epoch):
        draw, held, paths = random.Random(epoch), np.zeros(0, np.int64), sorted(folder.iterdir())
        for path in draw.sample(paths, len(paths)):
            with open(path, "rb") as file:
                draw.shuffle(lines := file.readlines())
            for start in range(0, len(lines), 1000):
                encodings = tokenizer.encode_batch_fast([decode(line)["text"] for line in lines[start : start + 1000]])
                tokens = np.fromiter(itertools.chain.from_iterable(one.ids for one in encodings), np.int64)
                held = np.concatenate([held, tokens])
                whole = len(held) - len(held) % (BATCH * LENGTH)
                for rows in held[:whole].reshape(-1, BATCH, LENGTH):
                    yield {"input_ids": torch.from_numpy(rows)}
                held = held[whole:]

    return batches


def hugging_face(folder, cache):
    """Streaming, with the batched map and the grouping of its language-modelling example."""
    import datasets

    tokenizer = _tokenizer(folder)

    def rows_of(batch):
        tokens = list(itertools.chain.from_iterable(one.ids for one in tokenizer.encode_batch_fast(batch["text"])))
        return {"input_ids": [tokens[at : at + LENGTH] for at in range(0, len(tokens) - LENGTH + 1, LENGTH)]}

    def collate(rows):
        return {"input_ids": torch.from_numpy(np.array([row["input_ids"] for row in rows]))}

    files = list(map(str, sorted(folder.iterdir())))
    dataset = datasets.load_dataset("json", data_files=files, split="train", streaming=True, cache_dir=str(cache))
    # Shuffling rows after the map is quicker than shuffling records before it, which goes record by record.
    dataset = dataset.map(rows_of, batched=True, remove_columns=["id", "label", "text"]).shuffle(0, buffer_size=1000)
    loader = DataLoader(dataset, batch_size=BATCH, collate_fn=collate)
    return lambda epoch: dataset.set_epoch(epoch) or loader


def ours(folder, cache, in_bulk=True, too_long="raise", **options):
    from lightning_shards import Packing, ShardedDataModule

    tokenizer = _tokenizer(folder)

    class Text(ShardedDataModule):
        def transform_batch(self, columns, split):
            return {"input_ids": [one.ids for one in tokenizer.encode_batch_fast(columns["text"])]}

    class PerRecord(ShardedDataModule):
        def transform(self, record, split):
            return {"input_ids": tokenizer.encode(record["text"]).ids}

    options |= {"batch_size": BATCH, "batching": Packing(LENGTH, too_long), "cache_dir": cache}
    loader = (Text if in_bulk else PerRecord)(folder, **options).loader("train")
    return lambda epoch: loader
