PYTHON ?= python3
# pip picks the newest torch that dqc allows; CI pins one with TORCH="torch==2.14.*".
TORCH ?= torch
BIN := .venv/bin
VLLM_BIN := .venv-vllm/bin
OLDEST_BIN := .venv-oldest/bin
# The tests' models are too small to gain from threads or from a pool of compilers, so each core runs its own tests.
ONE_CORE := OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1
PYTEST := python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
INSTALL := install --quiet --no-compile
SITE_PACKAGES := python -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

# The other environments compile only what they import, once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-slow sweep lint test-vllm test-sglang test-oldest gpu-check figures

setup: .venv/.installed

demo: setup
	$(BIN)/dqc demo

test: setup
	$(ONE_CORE) $(BIN)/$(PYTEST) -m "not slow and not sweep" $(ARGS)

test-slow: setup
	$(ONE_CORE) $(BIN)/$(PYTEST) -m "slow and not sweep" $(ARGS)

# What CI samples, in full: every method, kernel, tiling and card.
sweep: setup
	$(ONE_CORE) $(BIN)/$(PYTEST) -m sweep $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It installs nothing, so that it runs with no network: in .venv if there is one, else with $(PYTHON).
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# It writes docs/figures.md and the manual's pictures. Keep the machine idle meanwhile.
figures: .venv-sglang/.installed .venv-figures/.installed
	PYTHONPATH=$(CURDIR)/.venv-figures:$(CURDIR)/.venv-sglang $(BIN)/python -m benchmarks.figures
	$(BIN)/python -m benchmarks.few_bits formats --plot docs/few_bits.png
	$(BIN)/python -m benchmarks.pictures

# vLLM pins torch 2.13, the release that needs dqc's Inductor patch, and diffusers 0.40, the oldest that dqc supports.
test-vllm: .venv-vllm/.installed
	$(ONE_CORE) $(VLLM_BIN)/$(PYTEST) -m "not sweep" tests/vllm tests/compile/test_inductor_patch.py tests/integrations \
		tests/quant_methods/test_elements.py tests/layers/test_linear.py tests/checkpoint/test_round_trip.py \
		tests/compile/test_regional.py::test_inductor_computes_what_eager_does $(ARGS)

# SGLang's own loader and pipeline, on a CPU. It is part of the sweep, outside CI.
test-sglang: .venv-sglang/.installed
	$(ONE_CORE) PYTHONPATH=$(CURDIR)/.venv-sglang $(BIN)/$(PYTEST) tests/sglang $(ARGS)

# Each release's Dynamo traces differently, so the tests marked `oldest` compile on the oldest torch that dqc supports.
test-oldest: .venv-oldest/.installed
	$(ONE_CORE) $(OLDEST_BIN)/$(PYTEST) -m "oldest and not sweep" \
		$$(grep -rlF --include='test_*.py' mark.oldest tests) $(ARGS)

# pip would compile the bytecode on one core. Some packages ship files that are not valid Python, hence the `-`.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip $(INSTALL) "$(TORCH)" --editable ".[dev]"
	# Tests read these kernels' interfaces. On the path, other libraries would take them for usable.
	$(BIN)/pip $(INSTALL) --no-deps --upgrade --target .venv/peers fa3-fwd==0.0.3 flash-attn-4==4.0.0b43
	-$(BIN)/python -m compileall -qq -j0 .venv/lib
	touch $@

# Only torch and the packages built for it. The rest comes from .venv, with the 3 GB of CUDA 13 that both torches use.
.venv-oldest/.installed: .venv/.installed
	$(PYTHON) -m venv --without-pip .venv-oldest
	echo "import site; site.addsitedir('$$($(BIN)/$(SITE_PACKAGES))')" > "$$($(OLDEST_BIN)/$(SITE_PACKAGES))/shared.pth"
	$(OLDEST_BIN)/python -m pip $(INSTALL) --no-deps --ignore-installed "torch==2.11.*" "torchvision==0.26.*" "triton==3.6.*"
	touch $@

# Folders of packages to put on .venv's path.
.venv-sglang/.installed .venv-figures/.installed: .venv-%/.installed: .venv/.installed requirements-%.txt
	$(BIN)/pip $(INSTALL) --no-deps --upgrade --target .venv-$* --requirement requirements-$*.txt
	touch $@

.venv-vllm/.installed: pyproject.toml requirements-vllm.txt requirements-vllm-server.txt
	$(PYTHON) -m venv .venv-vllm
	$(VLLM_BIN)/pip $(INSTALL) torch==2.13.0 --requirement requirements-vllm.txt
	$(VLLM_BIN)/pip $(INSTALL) --no-deps xgrammar==0.2.8 apache-tvm-ffi==0.1.11 \
		vllm==0.32.0 vllm-omni==0.32.0rc1 cache-dit==1.5.0 --requirement requirements-vllm-server.txt --editable .
	# PyPI's torchvision registers operators that a CPU build of torch cannot load, and that the server never calls.
	find .venv-vllm -path '*/torchvision/_meta_registrations.py' -exec truncate --size 0 {} +
	touch $@
