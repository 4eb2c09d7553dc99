# Each target makes the virtual environment that it needs, under .venv/.
PYTHON ?= python3
PYTEST = -m pytest --numprocesses 2 --dist loadfile
# Without cached bytecode, importing the frameworks takes three times as long, in every process.
unexport PYTHONDONTWRITEBYTECODE
UV = UV_NATIVE_TLS=1 .venv/uv/bin/uv --quiet
COLAB = ipython==7.34.0 ipywidgets==7.7.1 anywidget==0.9.21
COMPILED = $(wildcard core/_kernels/*.[ch]) core/_tree/fast_flatten.py core/_tree/fast_flatten.pxd
JS_TOOLS = @biomejs/biome@2.6.11 typescript@7.1.2
# PyTorch's builds for CPUs come from conda-forge. Those of pip bring 5 GB of CUDA with them.
CONDA = micromamba create --quiet --yes --channel conda-forge --prefix "$(CURDIR)/$(@D)"
# The newest Python for which conda-forge has its newest PyTorch.
NEWEST_PYTHON = 3.13
BESIDE_TORCH = --editable ".[cloud,demo,flax,gguf,hub,jax,orbax,plot,tensorboard,transformers]" \
	attrs equinox hypothesis onnx optax optree pandas peft psutil pytest pytest-timeout pytest-xdist \
	safetensors
# The tests that lean most on other libraries.
VERSION_TESTS = -k "not keras and not (on_any_device and cpu)" \
	tests/core/arrays tests/core/libraries tests/core/models tests/core/rules \
	tests/core/analysis/test_plot.py tests/core/axes/test_ravel.py \
	tests/core/analysis/test_explaining.py tests/storage/publish/test_extract_lora.py \
	tests/pytree_nb/training/test_faults.py tests/pytree_nb/training/test_sound_runs.py \
	tests/core/tree/test_equal_to_jax.py tests/core/tree/test_register.py \
	tests/pytree_nb/resume/test_libraries.py \
	tests/pytree_nb/test_notebook_frameworks.py tests/pytree_nb/explorer/test_table.py \
	$(patsubst %,tests/storage/%.py,places/test_bucket_connections places/test_bucket_services \
		places/test_hub places/test_web \
		native/test_conformance_calls native/test_frozen \
		foreign/test_export foreign/test_formats foreign/test_pickles \
		foreign/test_gguf foreign/test_npy foreign/test_old_orbax foreign/test_plain \
		foreign/test_torch_dcp \
		publish/test_with_transformers \
		restore/test_in_place restore/test_optimizer_names runs/test_tensorboard runs/test_sweep) \
	tests/storage/frameworks/test_jax*.py tests/storage/frameworks/test_torch*.py

.PHONY: demo docs lab test test-all test-colab test-lowest test-newest test-gpu lint bench programs
.PHONY: lint-js format-js

demo: .venv/demo/ready
	.venv/demo/bin/python notebooks/run.py notebooks/tour.ipynb

docs: .venv/docs/ready
	rm -rf build/docs
	.venv/docs/bin/sphinx-build -q -W -E -c docs/site -d build/doctrees . build/docs

lab: .venv/lab/ready
	.venv/lab/bin/jupyter lab --allow-root notebooks/tour.ipynb

# The fast suite, which needs only Python and pip.
test: .venv/test/ready
	.venv/test/bin/python $(PYTEST) -m "not slow and not gpu"

# The fast suite, and then the rest: browsers, servers, published models and long tests.
test-all: test programs
	.venv/test/bin/python $(PYTEST) -m "slow and not gpu"

# Colab's Python, IPython and widgets, with the newest zarr and with no JAX or PyTorch.
test-colab: .venv/colab/ready
	.venv/colab/bin/python $(PYTEST) \
		tests/pytree_nb/magics tests/pytree_nb/explorer \
		$(patsubst %,tests/pytree_nb/widget/test_%.py,actions following pasted_lines retries still) \
		tests/storage/native/test_conformance*.py

# The lower bounds in pyproject.toml, and the newest release of everything.
test-lowest: VERSION_TESTS += tests/storage/publish/test_families.py -m "not gpu and not recent"
test-lowest: export EVERY_NTH_FAMILY ?= 4
test-lowest test-newest: test-%: .venv/%/ready programs
	.venv/$*/bin/python $(PYTEST) $(VERSION_TESTS)

test-gpu: .venv/gpu/ready
	.venv/gpu/bin/python -m pytest -m gpu tests/storage/frameworks/test_*_devices.py

lint: .venv/test/ready lint-js
	.venv/test/bin/ruff check .
	.venv/test/bin/ruff format --check .
	.venv/test/bin/mypy
	.venv/test/bin/lint-imports --no-logo
	.venv/test/bin/python .ci/check_imports.py

# Only these checks need Node. Without it they are left out, except in CI.
lint-js:
ifneq ($(CI)$(shell command -v npm),)
	$(MAKE) --no-print-directory .venv/node/ready
	.venv/node/node_modules/.bin/biome ci --error-on-warnings --colors=off
	.venv/node/node_modules/.bin/tsc
else
	@echo "The JavaScript was not checked: that needs Node 20 or later, with npm." >&2
endif

format-js: .venv/node/ready
	.venv/node/node_modules/.bin/biome check --write

.venv/node/ready: Makefile
	mkdir -p $(@D)
	npm install --prefix $(@D) --no-package-lock --no-audit --no-fund --ignore-scripts $(JS_TOOLS)
	touch $@

# ZipNN is built from source, so it stays out of the tests' environment, and may fail to install.
# Its dependencies are already there, and pip would fetch another PyTorch.
bench: .venv/test/ready
	-test -d .venv/zipnn/zipnn || .venv/test/bin/pip install --quiet --disable-pip-version-check \
		--no-deps --target .venv/zipnn zipnn==0.5.4
	PYTHONPATH="$(CURDIR)/.venv/zipnn" .venv/test/bin/python benchmarks/checkpoints.py \
		--chart docs/performance.png
	for name in experts store timelines training resuming hub porting export changes analysis passes scale hosts trees widget run_map; do \
		.venv/test/bin/python benchmarks/$$name.py || failed="$$failed $$name"; \
	done; echo "With NumPy alone:"; \
	PYTREE_NB_PURE=1 .venv/test/bin/python benchmarks/passes.py || failed="$$failed passes"; \
	test -z "$$failed" || { echo "These failed:$$failed"; exit 1; }

programs:
	bash .ci/install-programs

# These use the modules that .venv/test has compiled in place, which tests the stable ABI.
.venv/colab/ready .venv/docs/ready .venv/lowest/ready .venv/newest/ready: export PYTREE_NB_PURE = 1

.venv/uv/ready:
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/pip install --quiet --disable-pip-version-check uv
	touch $@

.venv/demo/ready .venv/docs/ready .venv/lab/ready: .venv/%/ready: pyproject.toml .venv/uv/ready
	$(PYTHON) -m venv --without-pip .venv/$*
	$(UV) pip install --python .venv/$* --editable ".[$*]"
	touch $@

# PyTorch comes through pip, whose settings may point at a CPU build.
.venv/test/ready: pyproject.toml setup.py $(COMPILED) .venv/uv/ready
	$(PYTHON) -m venv .venv/test
	.venv/test/bin/pip install --quiet --disable-pip-version-check --no-compile torch==2.13.0
	$(UV) pip install --python .venv/test --compile-bytecode --reinstall-package pytree-nb \
		--editable ".[test]"
	touch $@

.venv/colab/ready: pyproject.toml .venv/uv/ready
	$(UV) venv --clear --python ">=3.12" .venv/colab
	$(UV) pip install --python .venv/colab --editable ".[demo]" $(COLAB) \
		gguf huggingface_hub hypothesis pytest pytest-timeout pytest-xdist safetensors setuptools
	touch $@

.venv/lowest/ready: pyproject.toml .ci/lowest.py .venv/uv/ready
	$(CONDA) "python=$$($(PYTHON) .ci/lowest.py python)" \
		"pytorch==$$($(PYTHON) .ci/lowest.py torch)=cpu_generic*"
	$(PYTHON) .ci/lowest.py > $(@D)/pins.txt
	$(UV) pip install --python $(@D) --constraint $(@D)/pins.txt $(BESIDE_TORCH)
	touch $@

.venv/newest/ready: pyproject.toml .venv/uv/ready
	$(CONDA) python=$(NEWEST_PYTHON) "pytorch=*=cpu*"
	$(@D)/bin/python -c "from importlib.metadata import version; print('torch==' + version('torch'))" \
		> $(@D)/pins.txt
	$(UV) pip install --python $(@D) --constraint $(@D)/pins.txt --upgrade $(BESIDE_TORCH)
	touch $@

.venv/gpu/ready: pyproject.toml .venv/uv/ready
	$(UV) venv --clear $(@D)
	$(UV) pip install --python $(@D) --editable ".[torch]" "jax[cuda13]" \
		hypothesis pytest pytest-timeout
	touch $@
