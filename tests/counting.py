"""A model whose weights count how often each record's gradient was applied."""

import lightning as L
import torch


class CountsRecords:
    """For a LightningModule of either import name. `counts[epoch, id]` rises by 1 with each update that has it."""

    def __init__(self, records, epochs=2):
        super().__init__()
        self.counts = torch.nn.Parameter(torch.zeros(epochs, records))

    def training_step(self, batch, batch_idx):
        trainer = self.trainer
        # Undoes the means over ranks and over accumulated batches.
        scale = trainer.world_size * trainer.accumulate_grad_batches
        is_real = not trainer.datamodule.batch_info(batch_idx).is_padding
        return -self.counts[self.current_epoch, batch["id"]].sum() * scale * is_real

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
        schedulers = [
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=1.0), "interval": interval}
            for interval in ("step", "epoch")
        ]
        return [optimizer], schedulers

    def outcome(self):
        """What a resumed run must have in common with an unbroken one."""
        wrong = {tuple(at): self.counts[*at].item() for at in (self.counts.detach().round() != 1).nonzero().tolist()}
        scheduled = [config.scheduler.last_epoch for config in self.trainer.lr_scheduler_configs]
        return {"counts other than 1": wrong, "global_step": self.trainer.global_step, "scheduler steps": scheduled}


class Counting(CountsRecords, L.LightningModule):
    pass
