PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tests' processes share the cores, so an idle thread must not spin.
PYTEST := OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive \
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
QUICK := tests/_flower tests/cli tests/datasets tests/deployment tests/engines tests/evaluation \
	tests/protocol tests/settings tests/privacy/test_policy.py tests/test_arrays.py \
	tests/methods/test_hooks.py \
	tests/methods/test_every_method.py::test_it_learns_and_its_saved_model_agrees

.PHONY: demo gpu install lint lock programs pytest quick test

demo: install
	$(BIN)/fedcausal demo

install: $(VENV)/.installed

# For a machine without a network. It uses its own Python, and unpacks any wheels/ for what that
# lacks: benchmarks/wheels.py fetches them. GPU=--rehearse tries the steps on a CPU.
gpu:
	rm -rf build/wheels
	for wheel in $(wildcard wheels/*.whl); do $(PYTHON) -m zipfile -e $$wheel build/wheels; done
	PYTHONPATH="$(CURDIR):$(CURDIR)/build/wheels" $(PYTHON) benchmarks/gpu.py $(GPU)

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

# On all cores, unlike pip. Packages hold some files that are not meant to compile.
COMPILE = $(BIN)/python -m compileall -qq -j 0 -x '/tests?/' $(VENV)/lib 2>/dev/null || true
# The tested versions, where this Python has a lock file. `make lock` rewrites it.
LOCK := python-$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])').lock
INSTALL = $(BIN)/pip install --no-compile $(addprefix --constraint ,$(wildcard $(LOCK)))
# On Linux, PyPI's PyTorch brings 4 GB of CUDA. `make TORCH_INDEX=` takes it even without a GPU.
TORCH_INDEX ?= $(shell [ "$$(uname)" != Linux ] || command -v nvidia-smi >/dev/null \
	|| echo https://download.pytorch.org/whl/cpu)

$(VENV)/.torch: | $(BIN)/pip
	[ -z "$(TORCH_INDEX)" ] || $(INSTALL) --no-deps --retries 0 --timeout 15 \
		--index-url $(TORCH_INDEX) torch torchvision || echo "Taking PyTorch from PyPI instead."
	touch $@

$(VENV)/.installed: pyproject.toml | $(VENV)/.torch
	$(INSTALL) --editable .
	@$(COMPILE)
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/.torch
	$(INSTALL) --editable '.[cases,data,dev,dp,mlflow,onnx,tensorboard]'
	@$(COMPILE)
	touch $@ $(VENV)/.installed

lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' > $(LOCK)
