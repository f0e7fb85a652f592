"""Which candidates to time at one size, and which of them wins."""

from collections.abc import Callable, Iterable

from mlx_moe._tuning.candidates import Space, engine_of, tiles_of

Seconds = dict[str, float]
# Times those of the named candidates that work, side by side.
Timer = Callable[[Iterable[str]], Seconds]

# A rival has to beat the untuned choice by more than noise.
_MARGIN = 0.97
_CONFIRMATIONS = 2


def fastest(seconds: Seconds) -> str:
    default = next(iter(seconds))
    best = min(seconds, key=seconds.__getitem__)
    return best if seconds[best] < _MARGIN * seconds[default] else default


def search(space: Space, names: list[str], time: Timer) -> Seconds:
    """Times `names`, of which the first is the default, and then mixes their tiles.

    The two matmuls' times add up, so down is chosen first and then gate and up, one at a time.
    """
    seconds = time(names)
    tiles = [tiles_of(name)[0] for name in seconds if name != engine_of(name)]

    def best() -> str:
        return min((name for name in seconds if name != engine_of(name)), key=seconds.__getitem__)

    def add(more: Iterable[str]) -> None:
        if new := [name for name in more if name not in seconds]:
            seconds.update(time(new))

    if tiles:
        first = tiles_of(best())[0]
        add(space.name(first, down) for down in tiles)
        down = tiles_of(best())[1]
        add(space.name(first, down) for first in tiles)
        if any(space.tiles[tile].bm > 16 for tile in tiles_of(best())):
            add([f"{best()}+count"])
    _confirm(seconds, time)
    return seconds


def _confirm(seconds: Seconds, time: Timer) -> None:
    """A stall only adds time, so a rival wins only if its worst round beats the default's best."""
    default, confirmed = next(iter(seconds)), set[str]()
    while (rival := fastest(seconds)) not in (default, *confirmed):
        for _ in range(_CONFIRMATIONS):
            again = time([default, rival])
            seconds[default] = min(seconds[default], again[default])
            seconds[rival] = max(seconds[rival], again[rival])
        confirmed.add(rival)
