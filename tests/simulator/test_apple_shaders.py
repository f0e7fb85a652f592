"""What is handed to Apple's compiler on a Mac. Here a script stands in for that compiler."""

import os
import re

from macos import shaders

from .planting import SHADERS


def test_every_entry_point_and_engine_is_among_the_sources():
    texts = {path: path.read_text() for path in (SHADERS / "metal").rglob("*") if path.is_file()}
    everything = "\n".join(texts.values())
    names = re.findall(r"\[\[kernel\]\]\s+void\s+(\w+)", everything)
    entries = " ".join(shaders.sources())
    assert len(names) > 10
    assert [name for name in names if f"moe::{name}<" not in entries] == []
    assert all(engine in entries for engine in ("NaxLoop", "SimdgroupLoop"))


def test_a_shader_that_does_not_compile_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "xcrun").write_text('#!/bin/sh\n[ "$4" = -std=metal4.0 ] || ! echo too new >&2\n')
    (tmp_path / "xcrun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    sources = {"plain": "", "nax": "#include <MetalPerformancePrimitives/...>"}
    monkeypatch.setattr(shaders, "sources", lambda: sources)
    assert shaders.main([]) == 1
    assert capsys.readouterr() == (
        "2 of 3 compilations passed\n",
        "plain as metal3.1:\ntoo new\n\n",
    )
