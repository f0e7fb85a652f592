# Every target sets up what it needs, in .venv.
# macOS's own python3 is 3.9, and MLX has no wheels for a Python that runs under Rosetta.
PYTHON ?= python3 python3.14 python3.13 python3.12 python3.11 python3.10
SUITABLE := import platform, sys; sys.exit(sys.version_info < (3, 10) or (sys.platform, platform.machine()) == ("darwin", "x86_64"))
BIN := .venv/bin

# On Linux, MLX's back end: cpu, cuda12 or cuda13. After changing it, run `make clean`.
BACKEND ?= cpu

NATIVE := $(shell find csrc metal cuda portable -type f)
FORMATTED := $(shell find csrc metal cuda portable tools tests -name '*.h' -o -name '*.cpp' -o -name '*.metal')
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadgroup

.PHONY: run test test-long lint format cross-build apple-shaders apple-costs clean

run: .venv/.built
	$(BIN)/mlx-moe compare

test: .venv/.built .venv/.dev
	$(PYTEST)

test-long: .venv/.built .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PYTEST) -m long

lint: .venv/.built .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: .venv/.built .venv/.dev
	$(BIN)/python -m nanobind.stubgen -q -m mlx_moe._ext -o mlx_moe/_ext.pyi
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(FORMATTED)

cross-build: .venv/.built .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" PYTHONPATH=tools $(BIN)/python -m macos

apple-shaders: .venv/.built
	PYTHONPATH=tools $(BIN)/python -m macos.shaders

apple-costs: .venv/.built .venv/.dev
	PYTHONPATH=tools $(BIN)/python -m apple_costs

clean:
	rm -rf .venv build dist

.venv/.created:
	@for python in $(PYTHON); do \
	  if $$python -c '$(SUITABLE)' 2>/dev/null; then exec $$python -m venv --clear .venv; fi; \
	done; \
	echo "mlx_moe needs Python 3.10 or later, for arm64 on a Mac, and none of these is: $(PYTHON)." \
	  "Install one (brew install python), or name it: make PYTHON=/path/to/python" >&2; \
	exit 1
	$(BIN)/python -m pip install --quiet --upgrade 'pip>=25.1'
	touch $@

# Building against the environment's own MLX keeps rebuilds incremental.
.venv/.tools: pyproject.toml | .venv/.created
	$(BIN)/pip install --quiet --group build --group $(BACKEND)
	touch $@

.venv/.built: .venv/.tools CMakeLists.txt $(NATIVE)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation -Cbuild-dir=build/editable -e .
	touch $@

.venv/.dev: pyproject.toml | .venv/.built
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation -Cbuild-dir=build/editable -e '.[dev]'
	touch $@
