PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
QUICK := tests/_flower tests/cli tests/datasets tests/deployment tests/engines tests/evaluation \
	tests/protocol tests/settings tests/privacy/test_policy.py tests/test_arrays.py \
	tests/methods/test_hooks.py \
	tests/methods/test_every_method.py::test_it_learns_and_its_saved_model_agrees

.PHONY: demo gpu install lint programs pytest quick test

demo: install
	$(BIN)/fedcausal demo

install: $(VENV)/.installed

# PACS is a folder of <domain>/<class>/<image>. Without it, only the tests run.
gpu: $(VENV)/.installed-dev
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "PyTorch finds no GPU"'
	$(BIN)/pytest -m gpu --numprocesses 4
	[ -z "$(PACS)" ] || $(BIN)/python benchmarks/speed.py "$(PACS)" image-size=224 --only plain,feduni
	[ -z "$(PACS)" ] || $(BIN)/python benchmarks/frozen_speed.py "data=$(PACS)" domains=photo \
		clients=2 preset=paper --methods fedclip,fedcausal

test:
	$(MAKE) --jobs 2 $(VENV)/.installed-dev programs
	$(MAKE) --jobs 2 --keep-going lint pytest

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

pytest:
	$(BIN)/python -m compileall -q fedcausal_app
	$(PYTEST)

# The fast tests, and one run of every method. They need no Ray, nginx, browser or download.
quick: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q fedcausal_app
	$(PYTEST) -m 'not ray' $(QUICK) --ignore tests/datasets/test_greyscale.py

# The tests run a real proxy, a real browser and DCMTK's renderer.
programs:
	@PATH="$$PATH:/usr/sbin"; { command -v nginx && command -v chromium && command -v dcm2pnm; } >/dev/null || { \
		sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); $$sudo apt-get update -qq \
		&& $$sudo apt-get install -y -qq --no-install-recommends chromium dcmtk nginx-light; } \
		|| { echo "The tests need nginx, chromium and DCMTK. Install them, and put them on PATH."; exit 2; }

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11, 4))' \
		|| { echo "fedcausal needs Python 3.11.4 or later. Try: make PYTHON=python3.12"; exit 2; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --no-compile --editable '.[cases,data,dev,dp,onnx,tensorboard]'
	@# On all cores, unlike pip. Packages hold some files that are not meant to compile.
	@$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' $(VENV)/lib 2>/dev/null || true
	touch $@ $(VENV)/.installed
