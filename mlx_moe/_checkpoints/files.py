"""Where each tensor of a checkpoint lies. Only the files' headers are read."""

import json
import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path


class CheckpointError(ValueError):
    """A checkpoint that cannot be read exactly."""


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    file: Path
    offset: int
    nbytes: int
    # As safetensors spells it. MLX loads all the 8-bit floats as uint8.
    dtype: str
    shape: tuple[int, ...]
    # mlx-lm or mlx-vlm wrote it, so it already has the model's own name and arrangement.
    is_converted: bool


def tensors_in(folder: Path, pattern: str, *, is_whole: bool = True) -> dict[str, Tensor]:
    """Those of the files that match. A pipeline's rank has only some files, so is not whole."""
    files = {file.name for file in folder.glob(pattern)}
    listed = {name for name in _listed_files(folder) if fnmatch(name, pattern)}
    # Converted checkpoints often carry the index of the one that they were made from.
    if files & listed:
        if is_whole and (missing := sorted(listed - files)):
            raise CheckpointError(f"{folder / missing[0]} is missing. Download the model again")
        files &= listed
    return {
        tensor.name: tensor
        for name in sorted(files - {"consolidated.safetensors"})
        for tensor in _header(folder / name)
    }


def _listed_files(folder: Path) -> set[str]:
    try:
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        return set(index["weight_map"].values())
    except (OSError, ValueError, KeyError):
        return set()


def _header(file: Path) -> list[Tensor]:
    damaged = CheckpointError(f"{file} is cut short or damaged. Download it again")
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = 8 + int.from_bytes(stream.read(8), "little")
        if start > size:
            raise damaged
        text = stream.read(start - 8)
    tensors = []
    try:
        header = json.loads(text)
        is_converted = (header.pop("__metadata__", None) or {}).get("format") == "mlx"
        for name, entry in header.items():
            (begin, end), shape = entry["data_offsets"], tuple(entry["shape"])
            where = file, start + begin, end - begin
            tensors.append(Tensor(name, *where, entry["dtype"], shape, is_converted))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise damaged from None
    if any(tensor.offset + tensor.nbytes > size for tensor in tensors):
        raise damaged
    return tensors


def check_experts_agree(tensors: dict[str, Tensor]) -> None:
    """Stacking would fail too, but without the tensor's name."""
    firsts: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        family = re.sub(r"\.experts\.\d+\.", ".experts.*.", name)
        first = firsts.setdefault(family, tensor)
        if tensor.shape != first.shape:
            raise CheckpointError(
                f"{name} has shape {tensor.shape}, but {first.name} has {first.shape}."
                " Download the model again"
            )
