"""A monitor for Lightning, and Lightning's checkpoints in our format."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import CheckpointIO as _CheckpointIO
from lightning.pytorch.plugins import TorchCheckpointIO

from .._api import checkpoints
from .._training.callback import CallbackBase
from .._training.context import MonitorOptions
from ..core._arrays.torch_adapter import is_tensor
from ..core._runtime.text import listing
from ..core._state.flat import Flat
from ..core._state.selector import Where
from ..core._warnings import warn
from ..storage._save.save import save
from ..storage._source.source import is_path
from ..storage._store import Store

__all__ = ["CheckpointIO", "LoadsCheckpoints", "MonitorCallback"]


class MonitorCallback(Callback):  # type: ignore[misc]
    """Runs `pt.monitor` by the trainer's `global_step`, and records what the module logs.

    The options are those of `pt.monitor`.
    """

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        *,
        every: int = 50,
        where: Where = None,
        activations: bool = False,
        ignore: str | Iterable[str] = (),
        on_finding: Literal["warn", "raise"] = "warn",
    ) -> None:
        self._base = CallbackBase(
            store, MonitorOptions(every, where, activations, ignore, on_finding)
        )
        self._logged: dict[str, object] = {}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._base.begin(pl_module, trainer.optimizers, trainer.global_step, has_batches=True)
        self._logged = dict(trainer.callback_metrics)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._base.see_batch(batch)
        self._base.follow(trainer.global_step)
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if trainer.global_step != self._step:  # else gradients are being accumulated
            self._base.end_step(trainer.global_step)
            self._log(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer)

    def _log(self, trainer: Any) -> None:
        """Log the new metrics. Lightning keeps each last value, so a new one has a new address."""
        now = dict(trainer.callback_metrics)
        new = {
            name: x for name, x in now.items() if _address(x) != _address(self._logged.get(name))
        }
        self._logged = now
        self._base.log(trainer.global_step, new)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        self._base.flush(trainer.global_step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._base.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._base.end(is_complete=False)


def _address(value: Any) -> int:
    return int(value.data_ptr()) if isinstance(value, torch.Tensor) else id(value)


def _warn_of_code(hyperparameters: object) -> None:
    given = hyperparameters if isinstance(hyperparameters, Mapping) else {}
    if names := [str(name) for name, x in given.items() if callable(x)]:
        warn(
            f"A checkpoint holds no code, so it cannot give back the hyperparameter "
            f"{listing(names)}. Pass that to load_from_checkpoint, and name it in "
            "save_hyperparameters(ignore=...)."
        )


def _is_ours(path: object) -> bool:
    return is_path(path) and checkpoints.open(path)._contents.manifest is not None


class CheckpointIO(_CheckpointIO):  # type: ignore[misc]
    """Saves Lightning's checkpoints as HDF5: all or nothing, with checksums, and with no pickle.

    They keep Lightning's names, which end in `.ckpt`. Those that Lightning wrote itself still load.
    """

    def save_checkpoint(
        self,
        checkpoint: dict[str, Any],
        path: str | os.PathLike[str],
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        _warn_of_code(checkpoint.get("hyper_parameters"))
        save(checkpoint, path, overwrite=True, options=storage_options, suffix=".h5")

    def load_checkpoint(
        self, path: str | os.PathLike[str], map_location: Any = None, **options: Any
    ) -> Any:
        """Tensors come on the CPU unless `map_location` names a device."""
        if not _is_ours(path):
            placed = {} if map_location is None else {"map_location": map_location}
            return TorchCheckpointIO().load_checkpoint(path, **placed, **options)
        device = map_location if isinstance(map_location, str | torch.device) else "cpu"
        flat = Flat.of(checkpoints.restore(path))
        return flat.rebuild(x.to(device) if is_tensor(x) else x for x in flat.leaves)

    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        TorchCheckpointIO().remove_checkpoint(path)


class LoadsCheckpoints:
    """A base class with which a module's `load_from_checkpoint` also reads our format.

    Lightning's own method asks no `CheckpointIO`. Put this class before `LightningModule`.
    """

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *arguments: Any, **options: Any) -> Any:
        """As Lightning's. For a moment, a checkpoint of ours is in memory twice."""
        if _is_ours(checkpoint_path):
            # Lightning reads only what torch.save writes. This copy never leaves the memory.
            torch.save(checkpoints.restore(checkpoint_path), checkpoint_path := io.BytesIO())
            checkpoint_path.seek(0)
        return super().load_from_checkpoint(checkpoint_path, *arguments, **options)  # type: ignore[misc]
