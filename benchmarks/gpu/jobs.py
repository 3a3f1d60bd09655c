"""Each job's model and loaders. Without a GPU, a model is a step that sleeps."""

import io
import math
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import lightning as L
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

from lightning_shards import Files, Images, Packing, ShardedDataModule

from . import files

HAS_GPU = torch.cuda.device_count() > 0
SIDE, LENGTH = 224, 1024


@dataclass
class Job:
    unit: str
    per_step: int
    model: Callable
    loaders: dict[str, Callable] = field(default_factory=dict)
    """The ceiling repeats the batches of "ours", which has default settings."""
    cores: int | None = None


class Model(L.LightningModule):
    def __init__(self, net, loss, optimizer=torch.optim.AdamW):
        super().__init__()
        self.net, self.loss, self.optimizer = net, loss, optimizer

    def training_step(self, batch, batch_idx):
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), fused=HAS_GPU)


def sleeper(seconds):
    return Model(nn.Linear(1, 1), lambda net, batch: time.sleep(seconds) or net.weight.sum())


def resnet(name):
    import torchvision

    def loss(net, batch):
        pixels = batch["image"].to(torch.bfloat16, memory_format=torch.channels_last) / 127.5 - 1
        return nn.functional.cross_entropy(net(pixels), batch["label"])

    net = torchvision.models.get_model(name, num_classes=files.CLASSES).to(memory_format=torch.channels_last)
    return Model(net, loss, partial(torch.optim.SGD, lr=1e-3, momentum=0.9))


def mlp():
    inputs = len(files.FEATURES) + files.EMBEDDING
    net = nn.Sequential(nn.Linear(inputs, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 2))
    return Model(net, lambda net, batch: nn.functional.cross_entropy(net(batch["x"]), batch["y"]))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 12}
    return Model(LlamaForCausalLM(LlamaConfig(vocab_size=50304, **sizes)), lambda net, batch: net(**batch).loss)


class WithPillow(torch.utils.data.Dataset):
    """What torchvision's ImageFolder does with a random resized crop and a flip, without its conversions."""

    def __init__(self, folder):
        self.paths = sorted(map(str, folder.glob("*/*.jpg")))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        path = Path(self.paths[number])
        image = Image.open(io.BytesIO(path.read_bytes())).convert("RGB")
        area, ratio = image.width * image.height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        wide, high = min(int(math.sqrt(area * ratio)), image.width), min(int(math.sqrt(area / ratio)), image.height)
        left, top = random.randint(0, image.width - wide), random.randint(0, image.height - high)
        image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (left, top, left + wide, top + high))
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image
        return {"image": np.array(image), "label": int(path.parent.name)}


def channels_first(samples):
    batch = torch.utils.data.default_collate(samples)
    return batch | {"image": batch["image"].permute(0, 3, 1, 2)}


def images(folder, model, cores=None):
    folder, batch = files.made(folder, files.pictures, 320 if HAS_GPU else 40), 256 if HAS_GPU else 64
    most = cores or len(os.sched_getaffinity(0))

    def ours(device="auto"):
        source, images = Files(folder, label="folder"), Images(SIDE, device=device)
        return ShardedDataModule(source, images=images, batch_size=batch, drop_last=True)

    def dataloader(workers):
        options = {"collate_fn": channels_first, "pin_memory": HAS_GPU, "persistent_workers": True, "drop_last": True}
        return DataLoader(WithPillow(folder), batch, shuffle=True, num_workers=workers, **options)

    loaders = {"ours": ours} | {f"ours, {where}": partial(ours, where) for where in ("cpu", "cuda") if HAS_GPU}
    counts = [most - 2, most] if most > 4 else [most, most + 1]
    return Job(
        "images", batch, model, loaders | {f"DataLoader, {n} workers": partial(dataloader, n) for n in counts}, cores
    )


class Table(ShardedDataModule):
    def transform_batch(self, columns, split):
        return {"x": np.column_stack([columns[name] for name in (*files.FEATURES, "embedding")]), "y": columns["label"]}


def with_workers(make):
    """Default settings, and two explicit ones."""
    most = min(len(os.sched_getaffinity(0)), 8)
    return {"ours": make} | {f"ours, {n} workers": partial(make, num_workers=n) for n in (0, most)}


def table(folder, batch):
    folder = files.made(folder, files.table, 32 if HAS_GPU else 16)
    model = mlp if HAS_GPU else partial(sleeper, batch / 1e6)
    return Job("rows", batch, model, with_workers(partial(Table, folder, batch_size=batch, drop_last=True)))


@cache
def tokenizer():
    from tokenizers import Tokenizer

    path = os.environ.get("TOKENIZER")
    return Tokenizer.from_file(path) if path else Tokenizer.from_pretrained("openai-community/gpt2")


class Text(ShardedDataModule):
    def transform_batch(self, columns, split):
        return [one.ids for one in tokenizer().encode_batch(columns["text"])]


def text(folder):
    packing = Packing(LENGTH, too_long="split", separator=50256, style="hf")
    make = partial(Text, files.made(folder, files.text, 16), batch_size=32, batching=packing)
    return Job("tokens", 32 * LENGTH, llama if HAS_GPU else partial(sleeper, 0.15), with_workers(make))


class Busy(ShardedDataModule):
    def transform_batch(self, columns, split):
        until = time.thread_time() + 0.04
        while time.thread_time() < until:
            sum(range(100))
        return np.array(list(map(len, columns["text"])))


def hook(folder):
    make = partial(Busy, files.made(folder, files.text, 16), batch_size=32)
    return Job("records", 32, partial(sleeper, 0.03), with_workers(make))


JOBS = {
    "resnet18": partial(images, model=partial(resnet, "resnet18") if HAS_GPU else partial(sleeper, 0.005)),
    "mlp-4096": partial(table, batch=4096),
    "mlp-32768": partial(table, batch=32768),
    "llama": text,
    "python-hook": hook,
}
if HAS_GPU:
    JOBS["resnet50"] = partial(images, model=partial(resnet, "resnet50"))
    JOBS["resnet18-4-cores"] = partial(JOBS["resnet18"], cores=4)
