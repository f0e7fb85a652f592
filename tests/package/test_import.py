import subprocess
import sys


def test_import_waits_for_no_large_module():
    program = "import sys, mlx_moe; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "mlx_moe._ext" in modules
    assert not modules & {"numpy", "mlx.nn", "mlx_lm", "tqdm"}
