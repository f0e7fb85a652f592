# This workflow has been linted, but has not run yet.
name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # .ci/run would install these itself, but only as root.
      - run: sudo apt-get update && sudo apt-get install -y g++-aarch64-linux-gnu qemu-user
      - run: .ci/run

  shaders:
    uses: ./.github/workflows/shaders.yml

  # The GPU here is paravirtual and has no NAX, so a release does not wait for this job.
  apple-silicon:
    strategy:
      fail-fast: false
      matrix:
        # Metal 3 and Metal 4.
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make run
      - name: Fail if the runner has no GPU, since the suite would then pass without one
        run: .venv/bin/python -c "import mlx_moe; assert 'simdgroup' in mlx_moe.engines()"
      - run: make test
