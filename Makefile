PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
# Installing skips the compiler, so each module must be compiled once, by the first process to need it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint unit installs benchmark system

demo: .venv/plain
	$(BIN)/python examples/demo.py

test: lint unit installs

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

unit: .venv/dev system
	$(BIN)/pytest -q -n 2 --dist worksteal

installs: .venv/plain
	PYTHON=$(PYTHON) .ci/installs

benchmark: .venv/dev system
	$(BIN)/python -m benchmarks $(ARGS)

.venv/plain: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --editable .
	touch $@

.venv/dev: .venv/plain
	$(INSTALL) --editable ".[s3,ray]" --group dev
	touch $@

# torchcodec needs FFmpeg's libraries, and Ray's tests a network namespace that `ip` sets up.
system:
	@command -v ffmpeg >/dev/null && command -v ip >/dev/null || \
		($(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq --no-install-recommends ffmpeg iproute2)
