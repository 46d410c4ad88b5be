PYTHON ?= python3
BIN := .venv/bin
PYTHON_AT_HAND := $(if $(wildcard .venv/.installed),$(BIN)/python,$(PYTHON))
DEMO := runs/demo
ON_TWO_CORES := --numprocesses 2 --dist worksteal

.PHONY: setup lint check test test-all coverage gpu gpu-quick demo docs

setup: .venv/.installed

.venv/.installed: requirements.txt constraints.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --upgrade --target .venv/torchvision torchvision
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The paths are listed because other tests build models without the `models` fixture, so `needs_model` misses them.
check: lint
	$(BIN)/pytest --quiet -m "not exhaustive and not needs_model" tests/cli tests/config tests/data tests/test_project.py tests/test_utils.py

test: lint
	$(BIN)/pytest $(ON_TWO_CORES) -m "not exhaustive"

test-all: lint
	$(BIN)/pytest $(ON_TWO_CORES)

coverage: setup
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest $(ON_TWO_CORES) -m "not exhaustive"
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

# They print the tables for docs/performance.md. A rented GPU may have no network, so they install nothing.
gpu:
	$(PYTHON_AT_HAND) benchmarks/gpu.py $(FLAGS)

gpu-quick:
	$(PYTHON_AT_HAND) benchmarks/gpu.py --quick $(FLAGS)

demo: setup
	$(BIN)/python finetune.py --output_dir $(DEMO) --overwrite_output_dir --num_epochs 1 --batch_size 8
	$(BIN)/python export_hf_checkpoint.py --lora_weights $(DEMO) --overwrite_output_dir
	$(BIN)/python generate.py --lora_weights $(DEMO) --prompts_file demo/prompts.jsonl --compare --max_new_tokens 40
	$(BIN)/python generate.py --base_model exports/demo --prompt 'Remind me to phone Yusuf on Sunday'

# The pages that are made from the code. A test fails when they are out of date.
docs: setup
	$(BIN)/python docs/make_reference.py
