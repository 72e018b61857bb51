PYTHON ?= python3
OLDEST_PYTHON ?= python3.10

# Python compiles the few modules that get imported in far less time than pip compiles all, if it may keep them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-all test-mmdet test-oldest benchmark

demo: .venv-demo/.has-demo
	.venv-demo/bin/regionops demo

# Idle threads of one worker must not spin on the cores that the others need.
test test-all test-mmdet test-oldest: export OMP_WAIT_POLICY = PASSIVE
test-all: SWEEPS = --every-combination
test test-all: .venv/.has-test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(SWEEPS)

test-all: test-mmdet
test-mmdet: .venv-mmdet/.has-mmdet
	.venv-mmdet/bin/pytest -m slow tests/compat/test_mmcv_models.py

# The oldest PyTorch brings a Triton that is too old for the kernels.
test-oldest: .venv-oldest/.has-oldest
	.venv-oldest/bin/pytest --numprocesses auto --maxprocesses 8 --dist worksteal -m "not triton" \
		tests/frameworks tests/ops tests/compat tests/contract/test_schemas.py tests/contract/test_stored_models.py

benchmark: .venv/.has-benchmark
	.venv/bin/python -m benchmarks $(OPTIONS)

# The site is built from a copy of the pages in the repository's layout: see mkdocs.yml.
docs: .venv-docs/.has-docs
	rm -rf build/manual
	mkdir -p build/manual
	cp -R README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples build/manual
	.venv-docs/bin/zensical build --clean --strict

# A marker file stands for an environment with its packages installed. The demo has an environment of its own, because
# it needs none of the frameworks.
.venv-demo/.has-demo: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --editable ".[demo]"
	touch $@

# The site reads the source, so regionops itself is not installed.
.venv-docs/.has-docs: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "pip>=25.1"
	$(@D)/bin/pip install --quiet --no-compile --group docs
	touch $@

.venv-oldest/.has-oldest: override PYTHON = $(OLDEST_PYTHON)
.venv/.has-test .venv/.has-benchmark .venv-mmdet/.has-mmdet .venv-oldest/.has-oldest: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "pip>=25.1"
	$(@D)/bin/pip install --quiet --no-compile --editable ".[demo]" --group $(@F:.has-%=%)
	touch $@
