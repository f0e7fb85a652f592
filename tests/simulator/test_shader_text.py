"""What the simulator cannot see, since it has one variant of each function."""

import re

from .planting import SHADERS


def test_no_shader_takes_the_fast_fmax_or_fmin():
    """Those need not skip NaN."""
    files = [path for folder in ("metal", "portable") for path in (SHADERS / folder).rglob("*.*")]
    calls = [
        call for path in files for call in re.findall(r"[\w:]*\bfm(?:ax|in)\(", path.read_text())
    ]
    assert calls and all(call.startswith("precise::") for call in calls)
