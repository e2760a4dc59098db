# Each target does its own set-up, into .venv.
PYTHON ?= python3
VENV := .venv
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-all test-gpu test-projects test-lightning setup

# Further flags of `litflock train` go in FLAGS, as in: make demo FLAGS="--epochs 10"
demo: $(INSTALLED)
	$(VENV)/bin/python -m litflock.scripts.demo $(FLAGS)

test: $(INSTALLED)
	$(VENV)/bin/python -m pytest -n 2 --dist worksteal -m "not slow"

test-all: $(INSTALLED)
	$(VENV)/bin/python -m pytest -n 2 --dist worksteal

# For anyone with a card. It changes no power limit unless you add FLAGS=--change-power-limits.
test-gpu: $(INSTALLED)
	$(VENV)/bin/python tests/gpu/run.py $(FLAGS)

# Trains five projects from PyPI under gossip. They go into a folder of their own, so their pins change nothing else.
test-projects: $(INSTALLED)
	$(VENV)/bin/python -m pip install -q --no-deps --upgrade --target $(VENV)/projects -r tests/third_party/requirements.txt
	PYTHONPATH=$(VENV)/projects $(VENV)/bin/python -m pytest tests/third_party/projects.py

# Runs parts of Lightning's own tests under gossip. ARCHIVE is its repository's source, at the installed version.
test-lightning: $(INSTALLED)
	$(VENV)/bin/python tests/lightning_suite/run.py "$(ARCHIVE)" $(FLAGS)

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -e '.[dev]'
	touch $@
