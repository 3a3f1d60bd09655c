"""Classifies clips of sound from a manifest. Batches are formed by the manifest's seconds, and decoded afterwards.

pip install soundfile
python examples/speech.py fit --config examples/speech.yaml
"""

import io

import lightning as L
import soundfile
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_shards import ShardedDataModule, read_files

WORDS = ["low", "middle", "high"]


class Speech(ShardedDataModule):
    def __init__(self, root: str, **options):
        super().__init__(**options)
        self.root = root

    def sample_length(self, sample):
        return sample["duration"]

    def collate(self, samples, split):
        files = read_files([sample["audio"] for sample in samples], root=self.root)
        clips = [torch.from_numpy(soundfile.read(io.BytesIO(file), dtype="float32")[0]) for file in files]
        words = torch.tensor([WORDS.index(sample["text"]) for sample in samples])
        return nn.utils.rnn.pad_sequence(clips, batch_first=True), torch.tensor(list(map(len, clips))), words


class Listener(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.scores = nn.Linear(33, len(WORDS))

    def training_step(self, batch, batch_idx):
        clips, lengths, words = batch
        spectra = torch.stft(clips, 64, window=torch.hann_window(64, device=self.device), return_complex=True).abs()
        loss = nn.functional.cross_entropy(self.scores(16 * spectra.sum(2) / lengths[:, None]), words)
        self.log("loss", loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    LightningCLI(Listener, Speech)
