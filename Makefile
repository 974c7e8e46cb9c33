PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint test-torch test-lowest test-toolkits

demo: $(VENV)/demo-installed
	$(BIN)/quantplan plan torchvision:resnet50 -o plan.yaml

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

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
# torchao runs only on recent torch; where it cannot be imported, its tests are skipped.
TORCH_VERSIONS ?= 2.6 2.16
test-torch: $(BIN)/python
	$(BIN)/pip install -q uv
	set -e; for version in $(TORCH_VERSIONS); do \
		$(BIN)/uv venv -q --clear --python $(BIN)/python .venv-torch; \
		$(BIN)/uv pip install -q --python .venv-torch -e '.[test]' "torch==$$version.*"; \
		.venv-torch/bin/python -c 'import torchao' || $(BIN)/uv pip uninstall --python .venv-torch torchao; \
		.venv-torch/bin/pytest -n 2; \
	done
	rm -r .venv-torch

# The whole suite on the lowest versions that setup.cfg declares. The test tools are then added around those, the
# last two in versions that take so old a numpy.
WORKERS ?= 2
LOWEST = $(BIN)/uv pip install -q --python .venv-lowest
test-lowest: $(BIN)/python
	$(BIN)/pip install -q uv
	$(BIN)/uv venv -q --clear --python $(BIN)/python .venv-lowest
	$(LOWEST) --resolution lowest-direct -e '.[torchvision,timm,diffusers,onnx,gguf]'
	$(BIN)/uv pip freeze -q --python .venv-lowest --exclude-editable > .venv-lowest/lowest.txt
	$(LOWEST) --override .venv-lowest/lowest.txt -e '.[test]' 'pandas<3' 'scikit-learn<1.8'
	.venv-lowest/bin/python -c 'import torchao' || $(BIN)/uv pip uninstall --python .venv-lowest torchao
	.venv-lowest/bin/pytest -n $(WORKERS)
	rm -r .venv-lowest

# These toolkits need older versions of torch and transformers, so each gets an environment.
needs_llm_compressor = llmcompressor==0.15.0
needs_fms_mo = fms-model-optimizer==0.8.7 triton
test-toolkits: test-toolkit-llm_compressor test-toolkit-fms_mo

test-toolkit-%:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install -q torch==2.13.0 $(needs_$*) hypothesis pydantic pytest typer
	.venv-$*/bin/python -m pytest -q tests/backends/test_$*.py
