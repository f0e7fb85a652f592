"""What the simulator raises."""


class SimulatorError(RuntimeError):
    """The simulator could not build or run a shader."""


class RuleError(SimulatorError):
    """A shader does not compile, or breaks a rule of the Metal Shading Language."""


class ShaderFault(SimulatorError):
    """A shader did something whose result a GPU does not define."""


def quote_line(source: str, line: int) -> str:
    """Shows a line of a shader, counted from 1, as the last part of a message."""
    lines = source.split("\n")
    return f"\n  line {line}: {lines[line - 1].strip()}" if 0 < line <= len(lines) else ""
