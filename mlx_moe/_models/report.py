"""What runs where in a model."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from mlx_moe._checkpoints.files import Tensor
from mlx_moe._streaming.cache import CacheReport


class Extent(NamedTuple):
    """Where some rows of a parameter lie in the checkpoint's files."""

    # By the field of `ExpertWeights` that each one becomes.
    tensors: dict[str, Tensor]
    # Counted through all of a stack's matrices.
    rows: range
    # The codes' bytes are in the file just as the kernels read them, row after row.
    is_verbatim: bool


@dataclass(frozen=True)
class Origin:
    """What a model keeps of the publisher's checkpoint that it was loaded from."""

    layout: str
    unapplied: list[str]
    widened: list[str]
    # For each quantized parameter, its rows in turn.
    extents: dict[str, list[Extent]] = field(repr=False)


@dataclass
class Report:
    """Paths are those of `named_modules`. All but `dense` and `stock_dense` name expert layers."""

    engine: str
    patched: list[str] = field(default_factory=list)
    # Why the layer runs on stock MLX, and what to do about it.
    skipped: dict[str, str] = field(default_factory=dict)
    # Why a patched layer runs its projections one by one.
    unfused: dict[str, str] = field(default_factory=dict)
    # The routing style, where the router and the weighted sum are fused too.
    fused: dict[str, str] = field(default_factory=dict)
    # Why they are not.
    stock_routers: dict[str, str] = field(default_factory=dict)
    lora: list[str] = field(default_factory=list)
    # The winner at each token count.
    tuned: dict[str, str] = field(default_factory=dict)
    dense: list[str] = field(default_factory=list)
    # Dense layers that appeared after `patch`, as fusing LoRA makes them.
    stock_dense: list[str] = field(default_factory=list)
    # The publisher's `quant_method`, if the checkpoint was not in MLX's layout.
    layout: str | None = None
    # The checkpoint's scales for activations, which are never quantized here.
    unapplied: list[str] = field(default_factory=list)
    # Parameters, never experts, that had to be dequantized.
    widened: list[str] = field(default_factory=list)
    # None unless the experts stay on disk.
    cache: CacheReport | None = None

    def summary(self) -> str:
        """One line."""
        unapplied = f"; activations stay unquantized ({', '.join(self.unapplied)} not applied)"
        return self._counts() + (unapplied if self.unapplied else "")

    def _counts(self) -> str:
        total = len(self.patched) + len(self.skipped)
        if not total:
            done = f"{len(self.dense)} layers run on {self.engine}" if self.dense else ""
            return f"mlx_moe: {done or 'nothing to patch'}: this is a dense model"
        counts = {
            "with fused routers": self.fused,
            "one projection at a time": self.unfused,
            "under LoRA": self.lora,
            "tuned": self.tuned,
        }
        line = f"mlx_moe: {len(self.patched)} of {total} expert layers run on {self.engine}"
        line += "".join(f", {len(paths)} {what}" for what, paths in counts.items() if paths)
        if self.dense:
            count = f"{len(self.dense)} dense layers"
            line += f"; so do {count}" if self.patched else f"; {count} do"
        if self.skipped:
            line += f"; {len(self.skipped)} skipped: {next(iter(self.skipped.values()))}"
        return line

    def __str__(self) -> str:
        lines = [self.summary()]
        sections = {
            "skipped": self.skipped if len(set(self.skipped.values())) > 1 or self.patched else {},
            "unfused": self.unfused,
            "stock router": self.stock_routers,
            "tuned": self.tuned,
            "widened": dict.fromkeys(self.widened, "its module cannot hold the stored codes"),
            "stock": dict.fromkeys(self.stock_dense, "new since patch. Call patch again"),
        }
        for title, notes in sections.items():
            by_note = defaultdict(list)
            for path, note in notes.items():
                by_note[note].append(path)
            for note, (first, *others) in by_note.items():
                more = f" and {len(others)} more" if others else ""
                lines.append(f"  {title}: {first}{more}: {note}")
        return "\n".join(lines + ([str(self.cache)] if self.cache else []))
