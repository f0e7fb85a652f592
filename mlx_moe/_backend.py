"""Makes sure that MLX is there, in the version that the extension was built against."""

import sys

from mlx_moe._built_for import MLX_VERSION


def _advice() -> str:
    if sys.platform != "linux":
        return f"Run `pip install mlx=={MLX_VERSION}`."
    return (
        "On Linux, MLX needs a back end of its own version. Run"
        f" `pip install 'mlx[cpu]=={MLX_VERSION}'`, or the same with cuda12 or cuda13 in place of"
        " cpu for an NVIDIA GPU."
    )


try:
    import mlx.core as mx
except ImportError as error:
    raise ImportError(f"mlx_moe cannot load MLX ({error}). {_advice()}") from error

_installed = mx.__version__  # type: ignore[attr-defined]
if _installed != MLX_VERSION:
    raise ImportError(
        f"mlx_moe was built for MLX {MLX_VERSION}, whose C++ interface differs from that of the"
        f" installed {_installed}. {_advice()}"
    )
