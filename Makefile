PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo lint test test-all test-gpu benchmark

install: .venv/installed

# torch goes first, so that no other package chooses its version. pip would compile on one core; a few of the
# libraries' files are for other Pythons, and fail.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt torch
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev,speech,vision,video,metrics,tensorboard,wandb]'
	-$(BIN)/python -m compileall -qq -j0 -x '/tests?/|/torch/testing/' src .venv/lib
	touch $@

demo: install
	$(BIN)/isotrain train demo output=runs/demo-$$(date +%Y%m%d-%H%M%S)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --ignore tests/gpu
	$(BIN)/pytest --numprocesses 2 -p tests.simcuda tests/gpu

test-all: test
	$(BIN)/pytest -m slow --ignore tests/gpu
	$(BIN)/pytest -m slow -p tests.simcuda tests/gpu

# It installs nothing from the network: it takes .venv if that is there, or else PYTHON with the wheels in WHEELS.
GPU_PYTHON ?= $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
test-gpu:
ifdef WHEELS
	$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target build/site $(WHEELS)/*.whl
endif
	PYTHONPATH=$(CURDIR)/src$(if $(WHEELS),:$(CURDIR)/build/site) $(GPU_PYTHON) -m tests.gpu $(OPTIONS)

# The peers have an environment of their own: they are no dependency of isotrain.
.venv-peers/installed: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --constraint constraints.txt torch
	.venv-peers/bin/pip install --quiet --constraint constraints.txt --requirement benchmarks/peers.txt
	touch $@

benchmark: install .venv-peers/installed
	$(BIN)/python benchmarks/speed.py $(DATA) --peers .venv-peers/bin/python
	$(BIN)/python benchmarks/post_training.py $(DATA)/text/preferences/train.jsonl --peers .venv-peers/bin/python
	$(BIN)/python benchmarks/rl.py $(DATA)/text/preferences/train.jsonl --peers .venv-peers/bin/python
	$(BIN)/python benchmarks/vision.py --peers .venv-peers/bin/python
	$(BIN)/python benchmarks/generating.py $(DATA)
	$(BIN)/python benchmarks/sharded_memory.py
	$(BIN)/python benchmarks/qlora_learning.py $(DATA)/text/summaries --peers .venv-peers/bin/python
	$(BIN)/python benchmarks/large_models.py
	$(BIN)/python benchmarks/saving.py
	$(BIN)/python benchmarks/speech_speed.py $(DATA)/speech/digits/train.jsonl $(DATA)/speech/sentences/train.jsonl
	$(BIN)/python benchmarks/memory_cap.py $(DATA)/text/summaries/train.jsonl
	$(BIN)/python benchmarks/memory_forecast.py $(DATA)
	$(BIN)/python benchmarks/flatness.py
	$(BIN)/python benchmarks/memory_large.py
	$(BIN)/python benchmarks/preparing.py $(DATA)/text/plain/tinyshakespeare.txt
	$(BIN)/python benchmarks/large_corpus.py
	$(BIN)/python benchmarks/muon.py $(DATA)/text/plain/tinyshakespeare.txt
	$(BIN)/python benchmarks/deepspeed_parity.py --peers .venv-peers/bin/python
