"""Runs Metal compute shaders on the CPU, with checks that a GPU does not make."""

from metalsim.errors import RuleError, ShaderFault, SimulatorError
from metalsim.machine import execute
from metalsim.records import Buffer, Launch, LaunchRecord, Options
from metalsim.simulation import Run, simulate

__all__ = [
    "Buffer",
    "Launch",
    "LaunchRecord",
    "Options",
    "RuleError",
    "Run",
    "ShaderFault",
    "SimulatorError",
    "execute",
    "simulate",
]
