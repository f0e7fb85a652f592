"""Which engines this machine has, and which of them an op should use."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import mlx.core as mx

from mlx_moe import _ext, _shaders

Stream = mx.Stream | mx.Device | mx.DeviceType | None

_METAL = ("nax", "simdgroup")


@dataclass(frozen=True, eq=False)
class Path:
    """One way to run an op."""

    name: str
    instruction_set: int = 0
    simulated: bool = False
    self_checks: bool = False
    plan: _ext.Plan | None = None
    int8_activations: bool = False
    engine: _ext.Engine = field(init=False, repr=False)
    needs_gpu: bool = field(init=False, repr=False)
    is_stock: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        kind = _ext.EngineKind[self.name]
        made = _ext.Engine(
            kind,
            self.instruction_set,
            self.simulated,
            self.self_checks,
            self.plan,
            self.int8_activations,
        )
        object.__setattr__(self, "engine", made)
        needs_gpu = self.name not in ("cpu", "stock") and not self.simulated
        object.__setattr__(self, "needs_gpu", needs_gpu)
        object.__setattr__(self, "is_stock", self.name == "stock")


# The paths to try, in order. None leaves the choice to each op's stream.
Choice = tuple[Path, ...] | None

_choice: ContextVar[Choice] = ContextVar("mlx_moe_engine", default=None)
_shaders.use_sources()


def engines() -> list[str]:
    """The engines that this machine can run, best first."""
    if mx.metal.is_available():
        return [*(_METAL if _ext.is_nax_available() else _METAL[1:]), "cpu"]
    if mx.cuda.is_available() and int(mx.device_info(mx.gpu)["compute_capability_major"]) >= 8:
        return ["cuda", "cpu"]
    return ["cpu"]


@functools.cache
def _named(name: str) -> tuple[Path, ...]:
    sets = [f"cpu:{instruction_set}" for instruction_set in _ext.instruction_sets()]
    if name.removesuffix(":int8") in ("cpu", *sets) and name.endswith(":int8"):
        return (replace(_named(name.removesuffix(":int8"))[0], int8_activations=True),)
    if name in sets:
        return (Path("cpu", sets.index(name)),)
    if name not in (*engines(), "stock"):
        known = ", ".join([*engines(), *sets, "stock"])
        raise ValueError(f"engine {name!r} is not available on this machine, which has {known}")
    return (Path(name, self_checks=name in (*_METAL, "cuda")),)


@functools.cache
def _automatic(on_gpu: bool) -> tuple[Path, ...]:
    names = [*engines()[:-1], "stock"] if on_gpu else ["cpu"]
    return tuple(path for name in names for path in _named(name))


def current() -> Choice:
    choice = _choice.get()
    if choice is None and (name := _ext.engine_in_environment()):
        return _named(name)
    return choice


def resolve(stream: Stream) -> tuple[tuple[Path, ...], Stream]:
    """The paths for an op on `stream`, and the stream that they will run on."""
    paths = _choice.get()
    on_gpu = _ext.is_on_gpu(stream)
    if paths is None:
        if not (name := _ext.engine_in_environment()):
            return _automatic(on_gpu), stream
        paths = _named(name)
    if paths[0].needs_gpu == on_gpu or paths[0].is_stock:
        return paths, stream
    if stream is not None:
        raise ValueError(f"engine {paths[0].name!r} cannot run on the stream {stream}")
    return paths, mx.gpu if paths[0].needs_gpu else mx.cpu


@contextmanager
def using(choice: Choice) -> Iterator[None]:
    token = _choice.set(choice)
    try:
        yield
    finally:
        _choice.reset(token)


def call_using(choice: Choice, call: Callable[[], mx.array]) -> mx.array:
    """`using` for a path that every token takes, where a generator costs as much as the op."""
    token = _choice.set(choice)
    try:
        return call()
    finally:
        _choice.reset(token)


def engine(name: str) -> AbstractContextManager[None]:
    """Ops built inside the `with` block use this engine, and never fall back to another.

    `name` is one of `engines()`, "stock" for MLX's own operations, or "cpu:" and an instruction
    set, such as "cpu:avx2". A CPU engine's name may end in ":int8", which lets it round activations
    to int8 for speed.
    """
    if not isinstance(name, str):
        raise ValueError(f"engine: name is {name!r}, but needs to be a str")
    return using(_named(name))


def planned(plan: _ext.Plan) -> AbstractContextManager[None]:
    """Ops built inside use `plan` in place of the planner's."""
    return using(tuple(replace(path, plan=plan) for path in resolve(None)[0]))


@contextmanager
def simulated(
    name: str, hook: Callable[[_ext.Launch], None], *, as_on_a_mac: bool = False
) -> Iterator[None]:
    """Hands the launches of a Metal engine to `hook`.

    With `as_on_a_mac`, kernels check themselves at first use and fall back, as they do there when
    no engine is named.
    """
    if name not in _METAL:
        raise ValueError(f"engine {name!r} cannot be simulated: use 'nax' or 'simdgroup'")
    paths = [Path(metal, simulated=True, self_checks=as_on_a_mac) for metal in _METAL]
    paths = [*paths[_METAL.index(name) :], Path("stock")]
    outer_hook = getattr(_ext, "_launch_hook", None)
    _ext.set_launch_hook(hook)
    try:
        with using(tuple(paths if as_on_a_mac else paths[:1])):
            yield
    finally:
        _ext.set_launch_hook(outer_hook)
