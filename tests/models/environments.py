"""Virtual environments that add heavy or older packages to this one, for the long tests."""

import site
import subprocess
import sys
import venv


def python_with(folder, *packages, without_dependencies=()):
    """Its Python. What it does not install, it takes from this environment."""
    venv.create(folder, symlinks=True)
    (packages_folder,) = folder.glob("lib/*/site-packages")
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (packages_folder / "outer.pth").write_text("".join(lines))
    python = folder / "bin" / "python"
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--quiet",
        "--no-compile",
    ]
    for names, options in ((packages, []), (without_dependencies, ["--no-deps"])):
        if names:
            subprocess.run([*install, *options, *names], check=True)
    return python
