"""The activations between an expert's projections."""

import math
import sys

from mlx_moe import _ext

# The kernels' list, which starts with the identity.
KINDS = tuple(_ext.activation_kinds())

_DEFAULTS: dict[str, dict[str, float | None]] = {
    "swiglu": {"limit": None},
    "swiglu_oai": {"alpha": 1.702, "limit": 7.0},
    "swiglu_capped": {"limit": None},
    "situ": {"beta": 1.0, "linear_beta": None},
}
_ALIASES = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu"}


class Activation:
    """A function of the gate g and the up projection u.

    Below, m is min(g, limit), and clip(u) is u clamped to [-limit, limit].

    | Kind | Parameters | Formula |
    |---|---|---|
    | swiglu, silu | limit=None | silu(m) * clip(u) |
    | swiglu_oai | alpha=1.702, limit=7 | m * sigmoid(alpha * m) * (clip(u) + 1) |
    | swiglu_capped | limit=None | min(silu(g), limit) * clip(u) |
    | geglu, gelu, gelu_tanh | | the tanh form of GELU(g), times u |
    | situ | beta=1, linear_beta=None | beta * tanh(g / beta) * sigmoid(g) * bounded(u) |
    | gelu_erf | | the exact GELU(g), times u |
    | relu | | max(g, 0) * u |
    | relu2 | | max(g, 0)^2 * u |

    bounded(u) is linear_beta * tanh(u / linear_beta), or u. A limit of None, zero or less clamps
    nothing. An expert with no gate applies the function of g to its one projection.
    """

    __slots__ = ("fields", "kind", "needs_gate", "parameters")

    def __init__(self, kind: str, **parameters: float | None) -> None:
        self.kind = _ALIASES.get(kind, kind) if isinstance(kind, str) else ""
        if self.kind not in KINDS[1:]:
            known = ", ".join([*KINDS[1:], *_ALIASES])
            raise ValueError(f"activation is {kind!r}, but needs to be one of {known}")
        defaults = _DEFAULTS.get(self.kind, {})
        for name, value in parameters.items():
            if name not in defaults:
                known = " and ".join(defaults) or "none"
                raise ValueError(f"activation {kind!r} has no parameter {name!r}: it takes {known}")
            may_be_none = name in ("limit", "linear_beta")
            is_number = isinstance(value, int | float) and (
                abs(value) <= sys.float_info.max or abs(value) == math.inf
            )
            if not (is_number or (value is None and may_be_none)) or (
                "beta" in name and value == 0
            ):
                raise ValueError(f"activation {kind!r} cannot take {name}={value!r}")
        self.parameters = given = defaults | parameters

        alpha = given.get("alpha", given.get("beta")) or 0.0
        limit = given.get("limit") or abs(given.get("linear_beta") or 0.0)
        self.fields = (
            KINDS.index(self.kind),
            float(alpha),
            float(limit) if limit > 0 else math.inf,
        )
        self.needs_gate = self.kind == "swiglu_oai" or limit > 0

    def __repr__(self) -> str:
        parameters = "".join(f", {name}={value}" for name, value in self.parameters.items())
        return f"Activation({self.kind!r}{parameters})"


_PLAIN = {name: Activation(name) for name in (*KINDS[1:], *_ALIASES)}


def as_activation(activation: "str | Activation") -> Activation:
    if isinstance(activation, Activation):
        return activation
    return (isinstance(activation, str) and _PLAIN.get(activation)) or Activation(activation)
