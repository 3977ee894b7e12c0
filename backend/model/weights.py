"""Reading tensors out of safetensors files, one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch

from backend.errors import StartupError
from backend.model.checkpoint import weight_files

_FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Weights:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._folder, self._device, self._dtype = folder, device, dtype
        self._files: dict[str, Path] = {}
        for path in weight_files(folder):
            with _opened(path) as file:
                self._files.update(dict.fromkeys(file.keys(), path))

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """Returns a copy and unmaps the file, so that the checkpoint never counts as our memory."""
        if name not in self._files:
            raise StartupError(f"the weights in {self._folder} lack the tensor {name}")
        with _opened(self._files[name]) as file:
            stored: torch.Tensor = file.get_tensor(name)
            if stored.dtype not in _FLOAT_TYPES:
                raise StartupError(f"{name} is stored as {stored.dtype}; quantised models are not supported")
            if stored.shape != shape:
                raise StartupError(f"{name} has shape {tuple(stored.shape)}, but config.json implies {shape}")
            return stored.to(self._device, self._dtype, copy=True)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise StartupError(f"cannot read the weights in {path}: {error}") from error
