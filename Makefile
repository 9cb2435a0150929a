PYTHON ?= python3
VENV ?= .venv
STACKS ?= $(HOME)/.cache/mm_trainhooks/stacks
BIN := $(VENV)/bin
# Tests start hundreds of interpreters, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint stacks test-stacks test-zoo test-gpu bench

demo: $(VENV)/.installed
	$(BIN)/mm-trainhooks demo

test: $(VENV)/.installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m 'not (slow or long)'

test-slow: $(VENV)/.installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m 'slow or long'

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/mypy

stacks:
	tests/stacks/make-envs "$(STACKS)" $(NAMES)

# The third process fills the time in which Slurm's tests, and MMCV's runners, sleep.
test-stacks: $(VENV)/.installed stacks
	STACKS="$(STACKS)" $(BIN)/python -m pytest -q -n 3 --dist loadgroup --durations 15 \
	    tests/stacks/test_*.py

test-zoo:
	tests/stacks/make-envs "$(STACKS)" zoo
	"$(STACKS)/zoo/bin/python" -m pytest -q -n 2 tests/zoo/test_*.py

# It installs nothing, since a GPU machine has its own torch, and often no network.
test-gpu:
	$(PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "no GPU for torch")'
	$(PYTHON) -m pytest -q -n 4 -m cuda tests/unit tests/behaviour tests/engine; \
	    tests=$$?; $(PYTHON) -m benchmarks gpu && exit $$tests

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks

# mmengine asks for the OpenCV build that needs libGL, which servers often lack.
$(VENV)/.installed: requirements-dev.txt setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	$(BIN)/python -c 'import cv2' 2>/dev/null || { $(BIN)/pip uninstall -qy opencv-python && \
	    $(BIN)/pip install -q --force-reinstall --no-deps opencv-python-headless; }
	touch $@
