"""The DataModule and the callbacks, for programs that `import pytorch_lightning`.

Lightning cannot mix classes from `lightning` and `pytorch_lightning`, so import these three from here. They work as
those of `lightning_shards` do. Sources and everything else come from `lightning_shards`, for both import names.

Example:
    >>> import pytorch_lightning as pl
    >>> from lightning_shards.pytorch_lightning import ShardedDataModule
    >>> isinstance(ShardedDataModule("train.jsonl"), pl.LightningDataModule)
    True
"""

import lightning.pytorch
import pytorch_lightning as pl
from packaging.version import Version
from pytorch_lightning.core.hooks import DataHooks
from pytorch_lightning.core.mixins import HyperparametersMixin

from .api import datamodule
from .callbacks import monitor, predictions

__all__ = ["DataMonitor", "PredictionWriter", "ShardedDataModule"]

# pip does not keep the two in step, and trainer/internals/ knows the loops of one minor release.
if Version(pl.__version__).release[:2] != Version(lightning.pytorch.__version__).release[:2]:
    raise ImportError(
        f"pytorch_lightning is at {pl.__version__}, and lightning_shards needs it at the version of lightning. "
        f"Run `pip install pytorch-lightning=={lightning.pytorch.__version__}`."
    )


# In this order of bases, whatever we do not define comes from pytorch_lightning, which compares hooks with its own.
class ShardedDataModule(  # type: ignore[misc]
    datamodule.ShardedDataModule,
    pl.LightningDataModule,
    DataHooks,
    HyperparametersMixin,
    lightning.pytorch.LightningDataModule,
):
    __doc__ = datamodule.ShardedDataModule.__doc__


class DataMonitor(monitor.DataMonitor, pl.Callback, lightning.pytorch.Callback):  # type: ignore[misc]
    __doc__ = monitor.DataMonitor.__doc__


class PredictionWriter(predictions.PredictionWriter, pl.Callback, lightning.pytorch.Callback):  # type: ignore[misc]
    __doc__ = predictions.PredictionWriter.__doc__
