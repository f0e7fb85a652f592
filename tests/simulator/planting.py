"""Plants a fault in a copy of one of our shaders."""

from pathlib import Path
from typing import NamedTuple

from mlx_moe import _ext

SHADERS = Path(_ext.__file__).parent / "shaders"


class Edit(NamedTuple):
    """Replaces the `nth` occurrence of `old` in `file`, which is in metal/ or portable/."""

    file: str
    old: str
    new: str
    nth: int = 0

    @property
    def path(self):
        return self.file if self.file.startswith("portable/") else f"metal/{self.file}"

    def plant(self, folder):
        """Writes the changed file under `folder`, which can then overlay the real shaders."""
        parts = (SHADERS / self.path).read_text().split(self.old)
        assert len(parts) > self.nth + 1, f"{self.file} no longer has `{self.old}`"
        before, after = parts[: self.nth + 1], parts[self.nth + 1 :]
        path = folder / self.path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.old.join(before) + self.new + self.old.join(after))
