# Each target makes the virtual environment that it needs, under .venv/.
PYTHON ?= python3
UV = UV_NATIVE_TLS=1 .venv/uv/bin/uv --quiet
COLAB = ipython==7.34.0 ipywidgets==7.7.1 anywidget==0.9.21

.PHONY: demo lab test test-colab lint bench programs

demo: .venv/demo/ready
	.venv/demo/bin/python notebooks/run.py notebooks/tour.ipynb

lab: .venv/lab/ready
	.venv/lab/bin/jupyter lab --allow-root notebooks/tour.ipynb

test: .venv/test/ready programs
	.venv/test/bin/python -m pytest --numprocesses 2 --dist loadfile

# Colab's Python, IPython and widgets, with the newest zarr and with no JAX or PyTorch.
test-colab: .venv/colab/ready
	.venv/colab/bin/python -m pytest --numprocesses 2 --dist loadfile \
		tests/pytree_nb/test_magic*.py tests/pytree_nb/test_widget*.py \
		tests/storage/test_conformance*.py

lint: .venv/test/ready
	.venv/test/bin/ruff check .
	.venv/test/bin/ruff format --check .
	.venv/test/bin/mypy
	.venv/test/bin/python .ci/check_imports.py

bench: .venv/test/ready
	for name in checkpoints store analysis scale hosts trees widget; do \
		.venv/test/bin/python benchmarks/$$name.py || exit; \
	done

programs:
	bash .ci/install-programs

.venv/uv/ready:
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/pip install --quiet --disable-pip-version-check uv
	touch $@

.venv/demo/ready .venv/lab/ready: .venv/%/ready: pyproject.toml .venv/uv/ready
	$(PYTHON) -m venv --without-pip .venv/$*
	$(UV) pip install --python .venv/$* --editable ".[$*]"
	touch $@

# PyTorch comes through pip, whose settings may point at a CPU build.
.venv/test/ready: pyproject.toml .venv/uv/ready
	$(PYTHON) -m venv .venv/test
	.venv/test/bin/pip install --quiet --disable-pip-version-check --no-compile torch==2.13.0
	$(UV) pip install --python .venv/test --editable ".[test]"
	touch $@

.venv/colab/ready: pyproject.toml .venv/uv/ready
	$(UV) venv --clear --python ">=3.12" .venv/colab
	$(UV) pip install --python .venv/colab --editable ".[demo]" $(COLAB) \
		huggingface_hub hypothesis pytest pytest-timeout pytest-xdist setuptools
	touch $@
