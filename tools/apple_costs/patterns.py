import re


def must(found: re.Match[str] | None) -> re.Match[str]:
    if found is None:
        raise RuntimeError("the compiler's output has changed its form")
    return found
