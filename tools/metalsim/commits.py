"""When MLX would commit a command buffer, by the rule in its Metal encoder."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class CommandBuffers:
    """Takes the records of mlx_moe's launch hook. The limits are a base or Pro chip's."""

    most_launches: int = 40
    most_mebi_elements: int = 40
    commits: int = 0
    _launches: int = 0
    # An allocation counts once, with the size that it is first bound with.
    _elements: dict[int, int] = field(default_factory=dict)

    def add(self, launch: Any) -> None:
        self._launches += 1
        for buffer in launch.buffers:
            self._elements.setdefault(buffer.address - buffer.offset, buffer.counted)
        is_full = sum(self._elements.values()) >> 20 > self.most_mebi_elements
        if is_full or self._launches > self.most_launches:
            self.commits, self._launches, self._elements = self.commits + 1, 0, {}
