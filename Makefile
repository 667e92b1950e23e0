# Resolved outside the repository, where pyenv does not look for the Python of .python-version.
PYTHON ?= $(shell cd / && python3 -c 'import sys; print(sys.executable)')
PROJECT_PYTHON_VERSION := $(shell cat .python-version)
# Not ?=, because Python's Docker images export this variable. The command line still overrides it.
PYTHON_VERSION := $(PROJECT_PYTHON_VERSION)
TORCH_BACKEND ?= auto

# uv does not byte-compile what it installs, and importing PyTorch from source takes each process 20 s.
unexport PYTHONDONTWRITEBYTECODE

ifeq ($(PYTHON_VERSION),$(PROJECT_PYTHON_VERSION))
VENV := .venv
RAY_EXTRA := ,ray
else
VENV := .venv-$(PYTHON_VERSION)
endif
BIN := $(VENV)/bin

EXTRAS_serve := openenv
EXTRAS_demo := train,report
EXTRAS_fast := report,rl,openenv,dev
EXTRAS_full := $(EXTRAS_fast),inspect,train,quantized$(RAY_EXTRA)
INSTALL = "$(PYTHON)" scripts/install.py --python $(PYTHON_VERSION)
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(PYTEST_OPTIONS)
GPU_CONSTRAINTS := trainers/jobs/constraints-gpu.txt
# The Node.js example is tested where npm and Node.js 26 or later are found.
HAS_NODE := $(shell command -v npm > /dev/null && node -p 'parseInt(process.versions.node) >= 26')
NODE_MODULES := $(if $(filter true,$(HAS_NODE)),examples/node/node_modules)

.PHONY: demo serve test test-fast lint bench gpu-check constraints

demo: $(VENV)/installed-demo
	$(BIN)/python examples/demo.py $(DEMO_OPTIONS)

serve: $(VENV)/installed-serve
	$(BIN)/speedrun serve

test: $(VENV)/installed-full $(NODE_MODULES)
	$(PYTEST)

test-fast: $(VENV)/installed-fast $(NODE_MODULES)
	$(PYTEST) --without-models -m 'not slow'

lint: $(VENV)/installed-full
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: $(VENV)/installed-full .venv-peers/installed
	for name in engine simulation network environments model_play training_regret; do $(BIN)/python benchmarks/$$name.py || exit; done

# With a GPU, this needs the environment that has vLLM.
ifeq ($(shell command -v nvidia-smi),)
gpu-check: $(VENV)/installed-full
else
gpu-check: .venv-gpu/installed
endif
	$(<D)/bin/python benchmarks/gpu_check.py $(GPU_CHECK_OPTIONS)

# PyTorch selects its own CUDA libraries, which differ between its builds. vLLM's image overrides the NCCL version.
COMPILE = $(BIN)/uv pip compile pyproject.toml --quiet --python $(PROJECT_PYTHON_VERSION) --only-binary :all: \
	--no-annotate --no-header --extra train --extra quantized --extra report
constraints: $(VENV)/installed-fast
	pins=$$($(COMPILE) --universal --extra inspect --extra rl --extra openenv --extra ray --extra dev) && \
	printf '%s\n' '# The versions for development and CI, written by `make constraints`.' "$$pins" \
		| grep -vE '^(nvidia-|cuda-|triton=)' > constraints.txt
	pins=$$($(COMPILE) --python-platform x86_64-manylinux_2_35 --extra vllm) && \
	printf '%s\n' '# The versions for training on a GPU with vLLM, written by `make constraints`.' "$$pins" \
		| grep -v '^nvidia-nccl-' > $(GPU_CONSTRAINTS)

$(VENV)/installed-demo $(VENV)/installed-full: TORCH_OPTION = --torch-backend $(TORCH_BACKEND)
$(VENV)/installed-%: pyproject.toml constraints.txt .python-version
	$(INSTALL) $(TORCH_OPTION) $(VENV) --constraints constraints.txt --editable '.[$(EXTRAS_$*)]'
	@touch $@

.venv-gpu/installed: pyproject.toml $(GPU_CONSTRAINTS) .python-version
	$(INSTALL) .venv-gpu --constraints $(GPU_CONSTRAINTS) --editable '.[train,quantized,report,vllm]'
	@touch $@

.venv-peers/installed: benchmarks/peers/requirements.txt .python-version
	$(INSTALL) .venv-peers --requirements $<
	@touch $@

.venv-verifiers/installed: integrations/verifiers/pyproject.toml pyproject.toml .python-version
	$(INSTALL) .venv-verifiers --project integrations/verifiers --editable integrations/verifiers
	@touch $@

examples/node/node_modules: examples/node/package.json
	cd examples/node && npm install --no-audit --no-fund --ignore-scripts
	@touch $@
