# Every target builds the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?= --numprocesses=2 --dist=loadgroup
DEMO_DIR ?= runs/demo
DOCS_VENV ?= .venv-docs
LOWEST_VENV ?= .venv-lowest
# Between them, these use every requirement.
LOWEST_TESTS ?= -m 'not long' tests/core/steps/test_store.py tests/tf/test_formats.py \
  tests/training/test_config_files.py tests/cli/test_inspect.py tests/formats/test_minari.py \
  tests/cli/test_import_and_export.py tests/tf/native/test_safety.py \
  tests/formats/test_lerobot.py tests/core/codecs/test_jpeg.py \
  tests/cli/test_train.py::test_pong_trains_quietly_and_resumes
# One or two fast files of each folder, which also need few kernels to be compiled.
QUICK_TESTS ?= -m 'not long' tests/test_architecture.py tests/test_interface.py \
  tests/core/steps/test_store.py tests/core/steps/test_extend.py tests/core/steps/test_updates.py \
  tests/core/sampling/test_episodes.py tests/core/sampling/test_priorities.py \
  tests/core/codecs/test_packing.py tests/core/frames/disk/test_folder.py \
  tests/tf/test_formats.py tests/tf/test_nests.py tests/tf/native/test_sampling.py \
  tests/collect/test_false_steps.py tests/agents/test_strings.py tests/actors/test_chunks.py \
  tests/reverb/test_tables.py tests/formats/test_loading.py tests/cli/test_main.py
OLDER_TF_VENV ?= .venv-older-tf
OLDER_TF_TESTS ?= tests/cli/test_import_and_export.py::test_there_and_back \
  tests/formats/test_minari.py::test_it_loads_every_kind_of_space

# uv compiles no bytecode, and without any, each process of a test takes ten seconds more to start.
unexport PYTHONDONTWRITEBYTECODE

BIN = $(VENV)/bin
# uv installs TensorFlow several times faster. For pip: make INSTALL='.venv/bin/pip install'
INSTALL ?= $(BIN)/uv pip install --quiet --python $(BIN)/python
HAS_TF_AGENTS = $(BIN)/python -c 'import importlib.util as u; exit(not u.find_spec("tf_agents"))'

.PHONY: test test-quick test-without-tf-agents test-lowest test-older-tf test-reverb endurance demo lint
.PHONY: docs venv venv-without-tf-agents

test: venv
	$(BIN)/python -m pytest $(PYTEST_ARGS) $(TESTS)

test-quick: venv
	$(BIN)/python -m pytest $(PYTEST_ARGS) $(QUICK_TESTS)

# Differs from `test` only on Python 3.12 and later, where TF-Agents is not a dependency.
test-without-tf-agents: venv-without-tf-agents
	$(BIN)/python -m pytest $(PYTEST_ARGS) $(TESTS)

# The lowest versions that setup.py allows. PYTHON should be the oldest too, which has their wheels.
test-lowest: $(LOWEST_VENV)/.installed
	$(LOWEST_VENV)/bin/python -m pytest $(PYTEST_ARGS) $(LOWEST_TESTS)

# The `datasets` extra beside TensorFlow 2.16, which has NumPy 1 and protobuf 4. PYTHON must be 3.12.
test-older-tf: $(OLDER_TF_VENV)/.installed
	$(OLDER_TF_VENV)/bin/python -m pytest $(OLDER_TF_TESTS)

# Compares replay_tf.reverb with Reverb itself, which needs Linux and Python 3.10 or 3.11.
test-reverb: venv
	$(INSTALL) --target $(VENV)/reverb --no-deps dm-reverb==0.14.0 portpicker
	REPLAY_TF_REQUIRE_REVERB=1 PYTHONPATH=$(VENV)/reverb \
	  $(BIN)/python -m pytest tests/reverb/test_programs.py -k reverb_itself

# Long trials of replay_tf alone, which CI does not run. FLAGS=--help lists the suites and flags.
# For a short look: make endurance SUITES=crashes,fuzz SCALE=0.01
endurance: venv
	$(BIN)/python -m tests.endurance $(SUITES:%=--suites=%) $(SCALE:%=--scale=%) $(FLAGS)

demo: venv
	$(BIN)/replay-tf train --config=dqn_pong --root_dir="$(DEMO_DIR)" --steps=5000
	$(BIN)/replay-tf inspect "$(DEMO_DIR)"

lint: venv-without-tf-agents
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Builds the manual into site/. A broken link or anchor, or a faulty docstring, fails it.
docs: $(DOCS_VENV)/.installed
	NO_MKDOCS_2_WARNING=1 $(DOCS_VENV)/bin/mkdocs build

venv: $(VENV)/.tf-agents
venv-without-tf-agents: $(VENV)/.installed

$(VENV)/.installed: setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(INSTALL) --editable '.[dev]'
	touch $@

$(LOWEST_VENV)/.installed: BIN = $(LOWEST_VENV)/bin
$(LOWEST_VENV)/.installed: setup.py
	$(PYTHON) -m venv --clear $(LOWEST_VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip compile --quiet --python $(BIN)/python --resolution lowest-direct setup.py \
	  --extra snappy --output-file $(LOWEST_VENV)/lowest.txt
	$(INSTALL) --constraint $(LOWEST_VENV)/lowest.txt --editable '.[test]'
	touch $@

$(OLDER_TF_VENV)/.installed: BIN = $(OLDER_TF_VENV)/bin
$(OLDER_TF_VENV)/.installed: setup.py
	$(PYTHON) -m venv --clear $(OLDER_TF_VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(INSTALL) --editable '.[datasets]' 'tensorflow==2.16.*' minari pytest pytest-timeout
	touch $@

$(DOCS_VENV)/.installed: BIN = $(DOCS_VENV)/bin
$(DOCS_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(DOCS_VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --group docs
	touch $@

# TF-Agents' own pins can't be met on Python 3.12 and later, but it runs there with these.
$(VENV)/.tf-agents: $(VENV)/.installed
	$(HAS_TF_AGENTS) || { \
	  $(INSTALL) tf-keras tensorflow-probability==0.23.0 gym==0.23.0 pygame && \
	  $(INSTALL) --no-deps tf-agents==0.19.0; }
	touch $@
