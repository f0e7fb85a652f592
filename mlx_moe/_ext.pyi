import enum
from collections.abc import Callable, Sequence

import mlx.core

import mlx_moe._weights

class Source:
    @property
    def is_in_files(self) -> bool: ...

class Arena:
    def add_layer(self, projections: Sequence[Sequence[Source]]) -> list[list[mlx.core.array]]: ...

class Store:
    def __init__(self) -> None: ...
    def locate(self, array: mlx.core.array) -> Source: ...
    def arena(self, nbytes: int) -> Arena: ...
    @property
    def hits(self) -> int: ...
    @property
    def misses(self) -> int: ...
    @property
    def bytes_read(self) -> int: ...
    @property
    def resident_bytes(self) -> int: ...

def is_on_disk(array: mlx.core.array) -> bool: ...

class EngineKind(enum.Enum):
    stock = 0

    cpu = 1

    cuda = 2

    simdgroup = 3

    nax = 4

class Tile:
    def __init__(self) -> None: ...
    @property
    def loop(self) -> str: ...
    @property
    def bm(self) -> int: ...
    @property
    def bn(self) -> int: ...
    @property
    def bk(self) -> int: ...
    @property
    def split_k(self) -> int: ...
    @property
    def band(self) -> int: ...
    def __repr__(self) -> str: ...

class Plan:
    def __init__(
        self, tile: Tile, counts_first: bool = False, sorts: bool = True, down: Tile | None = None
    ) -> None: ...
    @property
    def tile(self) -> Tile: ...
    @property
    def down(self) -> Tile: ...
    @property
    def counts_first(self) -> bool: ...
    @property
    def sorts(self) -> bool: ...
    def __repr__(self) -> str: ...

def candidate_tiles(
    engine: EngineKind,
    dtype: mlx.core.Dtype,
    transpose: bool,
    architecture: str | None = None,
    defaults_only: bool = False,
) -> list[Tile]: ...
def layer_plan(
    architecture: str,
    tokens: int,
    top_k: int,
    experts: int,
    hidden: int,
    intermediate: int,
    dtype: mlx.core.Dtype,
) -> Plan: ...

INVARIANT_TOKENS: int = 8

class Mode:
    @property
    def name(self) -> str: ...
    @property
    def is_quantized(self) -> bool: ...
    @property
    def bits(self) -> int: ...
    @property
    def group_size(self) -> int: ...
    @property
    def widths(self) -> list[int]: ...
    @property
    def group_sizes(self) -> list[int]: ...

def modes() -> list[Mode]: ...
def activation_kinds() -> list[str]: ...

class Engine:
    def __init__(
        self,
        kind: EngineKind,
        instruction_set: int = 0,
        simulated: bool = False,
        self_checks: bool = False,
        plan: Plan | None = None,
        int8_activations: bool = False,
    ) -> None: ...

class Kernel:
    @property
    def entry(self) -> str: ...
    @property
    def most_threads(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def passed_check(self) -> bool: ...
    @passed_check.setter
    def passed_check(self, arg: bool, /) -> None: ...
    def prepare(self) -> None: ...
    @property
    def source(self) -> str: ...
    def set_binary(self, arg: bytes, /) -> None: ...

class Planned:
    @property
    def plan(self) -> Plan: ...
    @property
    def unchecked(self) -> list[Kernel]: ...

class Unchecked(Exception):
    pass

class Buffer:
    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def is_output(self) -> bool: ...
    @property
    def counted(self) -> int: ...

class Launch:
    @property
    def name(self) -> str: ...
    @property
    def entry(self) -> str: ...
    @property
    def source(self) -> str: ...
    @property
    def buffers(self) -> list[Buffer]: ...
    @property
    def params(self) -> bytes: ...
    @property
    def grid(self) -> tuple: ...
    @property
    def threads(self) -> int: ...

def set_source_reader(arg: Callable, /) -> None: ...
def set_launch_hook(hook: Callable | None) -> None: ...
def instruction_sets() -> list[str]: ...
def engine_in_environment() -> str: ...
def thread_count() -> int: ...
def is_nax_available() -> bool: ...
def is_on_gpu(
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
) -> bool: ...
def validate_cast(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    op: str,
    x: mlx.core.array,
    block: tuple[int, int],
    pos_to_token: mlx.core.array | None,
    x_scales: mlx.core.array | None,
    round_scales: bool,
    swiglu: bool,
) -> None: ...
def plan_cast(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    op: str,
    x: mlx.core.array,
    block: tuple[int, int],
    pos_to_token: mlx.core.array | None,
    x_scales: mlx.core.array | None,
    round_scales: bool,
    swiglu: bool,
) -> Planned: ...
def cast(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    op: str,
    x: mlx.core.array,
    block: tuple[int, int],
    pos_to_token: mlx.core.array | None,
    x_scales: mlx.core.array | None,
    round_scales: bool,
    swiglu: bool,
) -> list[mlx.core.array]: ...
def validate_cast_back(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    codes: mlx.core.array,
    scales: mlx.core.array,
    block: tuple[int, int],
    dtype: mlx.core.Dtype,
) -> None: ...
def plan_cast_back(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    codes: mlx.core.array,
    scales: mlx.core.array,
    block: tuple[int, int],
    dtype: mlx.core.Dtype,
) -> Planned: ...
def cast_back(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    codes: mlx.core.array,
    scales: mlx.core.array,
    block: tuple[int, int],
    dtype: mlx.core.Dtype,
) -> list[mlx.core.array]: ...
def validate_scaled_mm(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    a: mlx.core.array,
    a_scales: mlx.core.array | None,
    a_block: tuple[int, int] | None,
    b: mlx.core.array,
    b_scales: mlx.core.array,
    b_block: tuple[int, int],
    preshuffled: bool,
    indices: mlx.core.array | None,
    dtype: mlx.core.Dtype,
) -> None: ...
def plan_scaled_mm(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    a: mlx.core.array,
    a_scales: mlx.core.array | None,
    a_block: tuple[int, int] | None,
    b: mlx.core.array,
    b_scales: mlx.core.array,
    b_block: tuple[int, int],
    preshuffled: bool,
    indices: mlx.core.array | None,
    dtype: mlx.core.Dtype,
) -> Planned: ...
def scaled_mm(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    a: mlx.core.array,
    a_scales: mlx.core.array | None,
    a_block: tuple[int, int] | None,
    b: mlx.core.array,
    b_scales: mlx.core.array,
    b_block: tuple[int, int],
    preshuffled: bool,
    indices: mlx.core.array | None,
    dtype: mlx.core.Dtype,
) -> list[mlx.core.array]: ...
def move_to_stream(
    inputs: Sequence[mlx.core.array],
    outputs: Sequence[mlx.core.array],
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
) -> None: ...
def with_gradient(
    inputs: Sequence[mlx.core.array],
    outputs: Sequence[mlx.core.array],
    backward: Callable,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
) -> list[mlx.core.array]: ...
def with_fixed_shapes(
    op: str,
    results: Sequence[mlx.core.array],
    given: Sequence[mlx.core.array],
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
) -> list[mlx.core.array]: ...
def aligned(
    array: mlx.core.array,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
) -> mlx.core.array: ...
def is_traced(arg: mlx.core.array, /) -> bool: ...
def validate_gather_qmm(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    x: mlx.core.array,
    w: mlx_moe._weights.ExpertWeights,
    lhs_indices: mlx.core.array | None,
    rhs_indices: mlx.core.array | None,
    transpose: bool,
) -> None: ...
def plan_gather_qmm(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    x: mlx.core.array,
    w: mlx_moe._weights.ExpertWeights,
    lhs_indices: mlx.core.array | None,
    rhs_indices: mlx.core.array | None,
    transpose: bool,
) -> Planned: ...
def gather_qmm(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    x: mlx.core.array,
    w: mlx_moe._weights.ExpertWeights,
    lhs_indices: mlx.core.array | None,
    rhs_indices: mlx.core.array | None,
    transpose: bool,
) -> list[mlx.core.array]: ...
def validate_expert_mlp(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    x: mlx.core.array,
    ids: mlx.core.array,
    weights: mlx.core.array | None,
    gate: mlx_moe._weights.ExpertWeights | None,
    up: mlx_moe._weights.ExpertWeights,
    down: mlx_moe._weights.ExpertWeights,
    activation: tuple[int, float, float],
    expert_map: mlx.core.array | None,
    dtype: mlx.core.Dtype | None,
    fp8_activations: bool,
) -> None: ...
def plan_expert_mlp(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    x: mlx.core.array,
    ids: mlx.core.array,
    weights: mlx.core.array | None,
    gate: mlx_moe._weights.ExpertWeights | None,
    up: mlx_moe._weights.ExpertWeights,
    down: mlx_moe._weights.ExpertWeights,
    activation: tuple[int, float, float],
    expert_map: mlx.core.array | None,
    dtype: mlx.core.Dtype | None,
    fp8_activations: bool,
) -> Planned: ...
def expert_mlp(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    x: mlx.core.array,
    ids: mlx.core.array,
    weights: mlx.core.array | None,
    gate: mlx_moe._weights.ExpertWeights | None,
    up: mlx_moe._weights.ExpertWeights,
    down: mlx_moe._weights.ExpertWeights,
    activation: tuple[int, float, float],
    expert_map: mlx.core.array | None,
    dtype: mlx.core.Dtype | None,
    fp8_activations: bool,
) -> list[mlx.core.array]: ...
def validate_expert_mlp_gradient(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    x: mlx.core.array,
    ids: mlx.core.array,
    weights: mlx.core.array | None,
    gate: mlx_moe._weights.ExpertWeights | None,
    up: mlx_moe._weights.ExpertWeights,
    down: mlx_moe._weights.ExpertWeights,
    activation: tuple[int, float, float],
    expert_map: mlx.core.array | None,
    dtype: mlx.core.Dtype | None,
    fp8_activations: bool,
    cotangent: mlx.core.array,
    table: mlx.core.array | None,
    tile_rows: int,
) -> None: ...
def plan_expert_mlp_gradient(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    x: mlx.core.array,
    ids: mlx.core.array,
    weights: mlx.core.array | None,
    gate: mlx_moe._weights.ExpertWeights | None,
    up: mlx_moe._weights.ExpertWeights,
    down: mlx_moe._weights.ExpertWeights,
    activation: tuple[int, float, float],
    expert_map: mlx.core.array | None,
    dtype: mlx.core.Dtype | None,
    fp8_activations: bool,
    cotangent: mlx.core.array,
    table: mlx.core.array | None,
    tile_rows: int,
) -> Planned: ...
def expert_mlp_gradient(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    x: mlx.core.array,
    ids: mlx.core.array,
    weights: mlx.core.array | None,
    gate: mlx_moe._weights.ExpertWeights | None,
    up: mlx_moe._weights.ExpertWeights,
    down: mlx_moe._weights.ExpertWeights,
    activation: tuple[int, float, float],
    expert_map: mlx.core.array | None,
    dtype: mlx.core.Dtype | None,
    fp8_activations: bool,
    cotangent: mlx.core.array,
    table: mlx.core.array | None,
    tile_rows: int,
) -> list[mlx.core.array]: ...
def outer_sums(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    left: mlx.core.array,
    right: mlx.core.array,
    ids: mlx.core.array,
    count: int,
) -> mlx.core.array: ...

class Score(enum.Enum):
    softmax = 0

    sigmoid = 1

    sqrt_softplus = 2

class Rank(enum.Enum):
    score = 0

    rounded = 1

    logit = 2

class RouteOptions:
    def __init__(
        self, arg0: Score, arg1: Rank, arg2: bool, arg3: bool, arg4: int, arg5: bool, /
    ) -> None: ...
    @property
    def score(self) -> Score: ...
    @property
    def rank(self) -> Rank: ...
    @property
    def ties_to_higher(self) -> bool: ...
    @property
    def group_ties_to_higher(self) -> bool: ...
    @property
    def group_best_of(self) -> int: ...
    @property
    def losers_score_zero(self) -> bool: ...

def validate_route(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    logits: mlx.core.array,
    top_k: int,
    bias: mlx.core.array | None,
    groups: int | None,
    top_groups: int | None,
    normalize: bool,
    scale: float,
    expert_scale: mlx.core.array | None,
    options: RouteOptions,
) -> None: ...
def plan_route(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    logits: mlx.core.array,
    top_k: int,
    bias: mlx.core.array | None,
    groups: int | None,
    top_groups: int | None,
    normalize: bool,
    scale: float,
    expert_scale: mlx.core.array | None,
    options: RouteOptions,
) -> Planned: ...
def route(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    logits: mlx.core.array,
    top_k: int,
    bias: mlx.core.array | None,
    groups: int | None,
    top_groups: int | None,
    normalize: bool,
    scale: float,
    expert_scale: mlx.core.array | None,
    options: RouteOptions,
) -> list[mlx.core.array]: ...
def validate_permute(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    x: mlx.core.array,
    table: mlx.core.array,
    sources: Sequence[int],
) -> None: ...
def plan_permute(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    x: mlx.core.array,
    table: mlx.core.array,
    sources: Sequence[int],
) -> Planned: ...
def permute(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    x: mlx.core.array,
    table: mlx.core.array,
    sources: Sequence[int],
) -> list[mlx.core.array]: ...
def validate_unpermute(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    rows: mlx.core.array,
    row_to_slot: mlx.core.array,
    slot_to_row: mlx.core.array,
    weights: mlx.core.array | None,
) -> None: ...
def plan_unpermute(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    rows: mlx.core.array,
    row_to_slot: mlx.core.array,
    slot_to_row: mlx.core.array,
    weights: mlx.core.array | None,
) -> Planned: ...
def unpermute(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    rows: mlx.core.array,
    row_to_slot: mlx.core.array,
    slot_to_row: mlx.core.array,
    weights: mlx.core.array | None,
) -> list[mlx.core.array]: ...
def validate_unpermute_gradient(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    rows: mlx.core.array,
    row_to_slot: mlx.core.array,
    weights: mlx.core.array,
    cotangent: mlx.core.array,
) -> None: ...
def plan_unpermute_gradient(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    rows: mlx.core.array,
    row_to_slot: mlx.core.array,
    weights: mlx.core.array,
    cotangent: mlx.core.array,
) -> Planned: ...
def unpermute_gradient(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    rows: mlx.core.array,
    row_to_slot: mlx.core.array,
    weights: mlx.core.array,
    cotangent: mlx.core.array,
) -> list[mlx.core.array]: ...
def validate_sort_experts(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    op: str,
    ids: mlx.core.array,
    num_experts: int,
    block_size: int,
    capacity: int | None,
    max_rows: int | None,
    expert_map: mlx.core.array | None,
    fills_with_slot_count: bool,
) -> None: ...
def plan_sort_experts(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    op: str,
    ids: mlx.core.array,
    num_experts: int,
    block_size: int,
    capacity: int | None,
    max_rows: int | None,
    expert_map: mlx.core.array | None,
    fills_with_slot_count: bool,
) -> Planned: ...
def sort_experts(
    engine: Engine,
    stream: mlx.core.Stream
    | mlx.core.ThreadLocalStream
    | mlx.core.Device
    | mlx.core.DeviceType
    | None,
    op: str,
    ids: mlx.core.array,
    num_experts: int,
    block_size: int,
    capacity: int | None,
    max_rows: int | None,
    expert_map: mlx.core.array | None,
    fills_with_slot_count: bool,
) -> list[mlx.core.array]: ...
