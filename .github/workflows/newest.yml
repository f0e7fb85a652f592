# This workflow has been linted, but has not run yet.
name: Newest MLX and mlx-lm

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      # nanobind must match the one that MLX was built with, so a failure may mean moving its pin.
      - name: Drop the pins of MLX and mlx-lm
        run: perl -pi -e 's/("mlx[][\w-]*)==[\d.]+/$1/g' pyproject.toml
      - run: make run
      - run: .venv/bin/pip list
      - run: make test
