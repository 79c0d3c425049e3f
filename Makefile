PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo lint test test-all benchmark

install: .venv/installed

# torch goes first, so that no other package chooses its version.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,speech,video]'
	touch $@

demo: install
	$(BIN)/isotrain train demo output=runs/demo-$$(date +%Y%m%d-%H%M%S)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2

test-all: test
	$(BIN)/pytest -m slow

# The peers have an environment of their own: they are no dependency of isotrain.
.venv-peers/installed: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --constraint constraints.txt torch
	.venv-peers/bin/pip install --quiet --constraint constraints.txt --requirement benchmarks/peers.txt
	touch $@

benchmark: install .venv-peers/installed
	$(BIN)/python benchmarks/text_speed.py $(DATA) --peers .venv-peers/bin/python
	$(BIN)/python benchmarks/sharded_speed.py $(DATA) --peers .venv-peers/bin/python
	$(BIN)/python benchmarks/sharded_memory.py
	$(BIN)/python benchmarks/saving.py
	$(BIN)/python benchmarks/speech_speed.py $(SPEECH)
	$(BIN)/python benchmarks/whisper_speed.py $(firstword $(SPEECH))
	$(BIN)/python benchmarks/memory_cap.py $(DATA)
	$(BIN)/python benchmarks/memory_large.py
	$(BIN)/python benchmarks/preparing.py
	$(BIN)/python benchmarks/deepspeed_parity.py --peers .venv-peers/bin/python
