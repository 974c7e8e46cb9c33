PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint test-torch test-toolkits

demo: $(VENV)/demo-installed
	$(BIN)/quantplan plan torchvision:resnet50 -o plan.yaml

test: lint
	$(BIN)/pytest -n 2

lint: $(VENV)/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo-installed: setup.cfg | $(BIN)/python
	$(BIN)/pip install --no-compile -e '.[torchvision]'
	touch $@

$(VENV)/test-installed: setup.cfg | $(BIN)/python
	$(BIN)/pip install --no-compile -e '.[test]'
	touch $@

# The whole suite on the oldest and the newest torch that we know to work, each in a throw-away environment.
TORCH_VERSIONS ?= 2.6 2.16
test-torch: $(BIN)/python
	$(BIN)/pip install -q uv
	set -e; for version in $(TORCH_VERSIONS); do \
		$(BIN)/uv venv -q --clear --python $(BIN)/python .venv-torch; \
		$(BIN)/uv pip install -q --python .venv-torch -e '.[test]' "torch==$$version.*"; \
		.venv-torch/bin/pytest -n 2; \
	done
	rm -r .venv-torch
