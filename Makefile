PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT_INSTALL := $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq --no-install-recommends
# pip writes no bytecode here, so the first process to import a module must write it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint kernel unit installs benchmark system libjpeg

demo: .venv/plain
	$(BIN)/python examples/demo.py

test: lint unit installs

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Installing does without C that fails to compile. This does not, and allows no warning.
kernel: .venv/dev
	CFLAGS="-Wall -Wextra -Wshadow -Werror" $(BIN)/python hatch_build.py
	$(BIN)/python -c "import webdataset_builder._media.kernel, webdataset_builder._storage.reads"

unit: kernel system
	$(BIN)/pytest -q -n 2 --dist worksteal

installs: .venv/plain system
	PYTHON=$(PYTHON) .ci/installs

benchmark: kernel system
	$(INSTALL) --group benchmark
	$(BIN)/python -m benchmarks $(ARGS)

.venv/plain: pyproject.toml hatch_build.py $(wildcard webdataset_builder/*/*.c) | libjpeg
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --editable .
	touch $@

.venv/dev: .venv/plain
	$(INSTALL) --editable ".[s3,ray]" --group dev
	touch $@

# torchcodec needs FFmpeg's libraries, and Ray's tests a network namespace that `ip` sets up.
system:
	@command -v ffmpeg >/dev/null && command -v ip >/dev/null || ($(APT_INSTALL) ffmpeg iproute2)

# The compiler prints a whole path only for a library that it has found.
libjpeg:
	@$(CC) -print-file-name=libjpeg.a 2>/dev/null | grep -q / || \
		(command -v apt-get >/dev/null && $(APT_INSTALL) gcc libjpeg-dev) || \
		echo "Without a C compiler and libjpeg-turbo, there will be no JPEG kernel."
