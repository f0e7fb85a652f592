"""Divides a budget into pools, each of which some layers share."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# A pool is a stack of experts to the kernels, whose sort and grid grow with it. So a large budget
# makes several pools, each with room for at least this many, and for two whole layers.
_ENOUGH_PLACES = 512


class Demand(NamedTuple):
    """What one layer asks of a pool."""

    experts: int
    top_k: int
    # One expert's bytes in each array.
    sizes: tuple[int, ...]

    @property
    def whole(self) -> int:
        return self.experts * sum(self.sizes)

    @property
    def least(self) -> int:
        """One token's experts are read while another's are multiplied."""
        return min(2 * self.top_k, self.experts) * sum(self.sizes)


class Pool(NamedTuple):
    nbytes: int
    layers: list[int]


def pools_for(budget: int, demands: Sequence[Demand]) -> list[Pool]:
    """The budget is at least each layer's least."""
    total = sum(demand.whole for demand in demands)
    if budget >= total:
        return [Pool(demand.whole, [index]) for index, demand in enumerate(demands)]
    alike = defaultdict(list)
    for index, demand in enumerate(demands):
        alike[demand.sizes].append(index)
    leasts = [max(demands[index].least for index in layers) for layers in alike.values()]
    if budget < sum(leasts):
        return [Pool(budget, list(range(len(demands))))]

    pools = []
    for (sizes, layers), least in zip(alike.items(), leasts, strict=True):
        wanted = sum(demands[index].whole for index in layers) - least
        places = (least + wanted * (budget - sum(leasts)) // (total - sum(leasts))) // sum(sizes)
        enough = max(_ENOUGH_PLACES, *(2 * demands[index].experts for index in layers))
        count = max(1, min(places // enough, len(layers)))
        for own in (layers[first::count] for first in range(count)):
            pools.append(Pool(places * len(own) // len(layers) * sum(sizes), own))
    return pools
