# This workflow has been linted, but has not run yet.
name: Shaders

on:
  workflow_call:

permissions:
  contents: read

jobs:
  # A runner's GPU is paravirtual and has no NAX, but Apple's compiler needs no GPU.
  compile:
    runs-on: macos-26
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Get Apple's compiler, which some images lack
        run: xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
      - run: make apple-shaders
