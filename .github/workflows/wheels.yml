# This workflow has been linted, but has not run yet.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  shaders:
    uses: ./.github/workflows/shaders.yml

  wheels:
    needs: shaders
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Build and try each wheel that pyproject.toml lists
        run: pipx run cibuildwheel --output-dir dist
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
