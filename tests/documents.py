"""Documents in which every token is unique, so that a batch tells what it holds."""

import json
import random

from lightning_shards import ShardedDataModule

WIDTH = 10_000


def lengths_of(count, seed=0, longest=40):
    draw = random.Random(seed)
    return [draw.randint(1, longest) for _ in range(count)]


def write_documents(path, lengths, start=0):
    path.write_text("".join(json.dumps({"id": i, "n": n}) + "\n" for i, n in enumerate(lengths, start)))
    return path


def tokens_of(record_id, length):
    """0 is left for padding."""
    return list(range(record_id * WIDTH + 1, record_id * WIDTH + 1 + length))


def all_tokens(lengths):
    return [token for i, length in enumerate(lengths) for token in tokens_of(i, length)]


class Documents(ShardedDataModule):
    def transform(self, record, split):
        return tokens_of(record["id"], record["n"])
