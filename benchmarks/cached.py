"""Packing from `Cached` tokens, beside tokenising on the fly and a Hugging Face dataset that was tokenised first.

All three give the same batch: `input_ids`, `position_ids` and `segment_ids` in 32 rows of 1,024, from shuffled
documents of about 300 tokens. The build is timed beside the tokenizer's own calls, one for each text. Run it in the
environment of `make bench`, which has `datasets`. It downloads GPT-2's tokenizer.
"""

import argparse
import json
import os
import tempfile
import time
from itertools import chain, islice
from pathlib import Path
from statistics import median

import numpy as np
import torch
from data import _chunks, print_header, print_row
from tokenizers import Tokenizer

from lightning_shards import Cached, Packing, ShardedDataModule

LENGTH, BATCH = 1024, 32
OPTIONS = {"batch_size": BATCH, "batching": Packing(LENGTH, too_long="split")}
tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"


def tokens_of(record):
    return tokenizer.encode(record["text"]).ids


def tokens_of_all(texts):
    return {"input_ids": [one.ids for one in tokenizer.encode_batch(texts)]}


class OnTheFly(ShardedDataModule):
    def transform_batch(self, columns, split):
        return tokens_of_all(columns["text"])


def packed(dataset):
    """A tuned loop: it takes 1,000 documents at a time as Arrow, and has no Python for each."""
    tokens = positions = np.zeros(0, np.int64)
    for table in dataset.shuffle(seed=0).with_format("arrow").iter(1000):
        lists = table["input_ids"].combine_chunks()
        offsets, values = lists.offsets.to_numpy(), lists.flatten().to_numpy()
        tokens = np.concatenate([tokens, values])
        positions = np.concatenate([positions, np.arange(len(values)) - np.repeat(offsets[:-1], np.diff(offsets))])
        while len(tokens) >= BATCH * LENGTH:
            rows, places = (one[: BATCH * LENGTH].reshape(BATCH, LENGTH) for one in (tokens, positions))
            tokens, positions = tokens[BATCH * LENGTH :], positions[BATCH * LENGTH :]
            # A document that a row's end has cut counts from 0 again.
            places = np.minimum(places, np.arange(LENGTH))
            batch = {"input_ids": rows, "position_ids": places, "segment_ids": (places == 0).cumsum(1)}
            yield {key: torch.from_numpy(value) for key, value in batch.items()}


def rate(batches, most=None):
    began = time.perf_counter()
    return sum(batch["input_ids"].numel() for batch in islice(batches, most)) / (time.perf_counter() - began) / 1e6


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def main():
    import datasets

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    datasets.disable_progress_bars()
    texts = [text for _, _, text in chain.from_iterable(_chunks(options.records, False, list))]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "texts.jsonl")).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        peer = datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=f"{folder}/hf")
        peer = peer.map(lambda columns: tokens_of_all(columns["text"]), batched=True, remove_columns=["text"])
        rounds = []
        for number in range(options.rounds):

            def cached(cache=f"{folder}/cache {number}"):
                return ShardedDataModule(Cached(path, tokens_of), cache_dir=cache, **OPTIONS)

            rounds.append(
                {
                    "Build, s": seconds(lambda: next(iter(cached().loader("train")))),
                    "The tokenizer alone, s": seconds(lambda: sum(len(tokenizer.encode(one).ids) for one in texts)),
                    "Cached, M tokens/s": rate(cached().loader("train")),
                    "On the fly": rate(OnTheFly(path, cache_dir=folder, **OPTIONS).loader("train"), 200),
                    "Hugging Face": rate(packed(peer)),
                }
            )
    figures = {name: median(one[name] for one in rounds) for name in rounds[0]}
    build, alone, ours, fly, theirs = figures.values()
    print_header(*figures, "Build / alone", "Cached / on the fly", "Cached / Hugging Face")
    print_row(*(f"{value:.2f}" for value in (*figures.values(), build / alone, ours / fly, ours / theirs)))


if __name__ == "__main__":
    main()
