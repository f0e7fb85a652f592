import os
import subprocess
import sys


def test_each_distinct_plan_is_logged_once():
    program = """if True:
        import mlx.core as mx, mlx_moe
        weights = mx.quantize(mx.ones((2, 64, 64)))
        for engine in ("cpu", "stock", "cpu"):
            with mlx_moe.engine(engine):
                mlx_moe.route(mx.ones((1, 4)), 2)
        with mlx_moe._engines.simulated("simdgroup", print):
            for tokens in (1, 1, 500, 501):
                x, ids = mx.ones((tokens, 1, 64)), mx.zeros(tokens, mx.int32)
                mlx_moe.gather_qmm(x, *weights, None, ids)
    """

    def logged(setting):
        command, environment = (
            [sys.executable, "-c", program],
            os.environ | {"MLX_MOE_LOG": setting},
        )
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return done.stderr.splitlines()

    *routes, few, many = logged("1")
    assert routes == ["mlx_moe: route on cpu", "mlx_moe: route on stock"]
    assert few != many and all(
        line.startswith("mlx_moe: gather_qmm on simdgroup: ") for line in (few, many)
    )
    assert logged("0") == []
