"""Classifies clips of video, from JSON annotations with a file of features for each clip.

pip install av
python examples/video.py fit --config examples/video.yaml
"""

import io
import os
from itertools import chain, dropwhile, islice

import av
import lightning as L
import numpy as np
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_shards import BadRecord, ShardedDataModule, read_files

LABELS, FRAMES = ["blue", "green", "red"], 8


def frames_from(video, seconds):
    start = seconds + (video.start_time or 0) / av.time_base  # Not every file's clock starts at 0.
    for target in start, start - 2, start - 20, 0:  # In MPEG-TS, a seek may land late.
        video.seek(int(max(target, 0) * av.time_base))
        frames = dropwhile(lambda frame: not frame.key_frame, video.decode(video=0))
        first = list(islice(frames, 1))
        if first and first[0].time <= start + 0.001:
            break
    return (frame for frame in chain(first, frames) if frame.time >= start - 0.001)


class Clips(ShardedDataModule):
    def __init__(self, root: str, size: int = 224, **options):
        super().__init__(**options)
        self.root, self.size = root, size

    def transform(self, record, split):
        try:
            # A clip is a small part of its video, so this seeks in the file, and does not read it whole.
            with av.open(os.path.join(self.root, record["video"])) as video:
                frames = frames_from(video, record["start"])
                pixels = [
                    f.to_ndarray(format="rgb24", width=self.size, height=self.size) for f in islice(frames, FRAMES)
                ]
        except av.FFmpegError as error:
            raise BadRecord(error) from error
        if len(pixels) < FRAMES:
            raise BadRecord(f"{record['video']} ends within the clip")
        features = torch.load(io.BytesIO(read_files(record["features"], root=self.root)), weights_only=True)
        return np.stack(pixels), features, LABELS.index(record["label"])


class Watcher(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.scores = nn.Linear(3 + 16, len(LABELS))

    def training_step(self, batch, batch_idx):
        clips, features, labels = batch
        colours = clips.float().mean((1, 2, 3)) / 64 - 2
        loss = nn.functional.cross_entropy(self.scores(torch.cat([colours, features], 1)), labels)
        self.log("loss", loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


if __name__ == "__main__":
    LightningCLI(Watcher, Clips)
