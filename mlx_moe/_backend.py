"""Makes sure that MLX is there, in the version that the extension was built against."""

from mlx_moe._built_for import MLX_VERSION

try:
    import mlx.core as mx
except ImportError as error:
    raise ImportError(
        f"mlx_moe cannot load MLX ({error}). On Linux, MLX needs a back end: run"
        f" `pip install 'mlx[cpu]=={MLX_VERSION}'`, or the same with cuda12 or cuda13 for an"
        " NVIDIA GPU. The extras cpu, cuda12 and cuda13 of mlx-moe-kernels do the same."
    ) from error

_installed = mx.__version__  # type: ignore[attr-defined]
if _installed != MLX_VERSION:
    raise ImportError(
        f"mlx_moe was built for MLX {MLX_VERSION}, whose C++ interface differs from that of the"
        f" installed {_installed}. Run `pip install mlx=={MLX_VERSION}`; on Linux name the"
        f" back end too, as in `pip install 'mlx[cpu]=={MLX_VERSION}'`."
    )
