PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
# pip compiles on one core, which is most of an install's time. Some packages hold files for other Pythons, which fail.
COMPILE := $(BIN)/python -m compileall -qq -j 0 $(VENV) || true

.PHONY: demo test test-all lint docs lowest bench u2model nemo

demo: $(VENV)/.demo
	$(BIN)/portamento convert facebook/wav2vec2-base-960h out/wav2vec2-flax --to flax --force

PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile
QUICK := $(shell cat tests/quick.txt)

test: $(VENV)/.quick
	$(PYTEST) $(QUICK)

test-all: test $(VENV)/.dev
	$(PYTEST) $(addprefix --ignore=,$(QUICK))

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) tests/lowest/pins.py > .venv-lowest/pins.txt
	.venv-lowest/bin/python -m pip install --quiet --disable-pip-version-check --no-compile -c .venv-lowest/pins.txt .
	rm -rf build
	.venv-lowest/bin/python tests/lowest/check.py

BENCHMARKS ?= verifying large scaling mms release faults code_faults matching wenet onnx_wenet onnx_wav2vec2 onnx_any_graph coreml \
    whisper_writing whisper_runtimes whisper_ports exporting piper parakeet

bench: $(VENV)/.dev $(VENV)/.piper
	for name in $(BENCHMARKS); do PYTHONPATH=$(VENV)/piper $(BIN)/python -m benchmarks.$$name || exit; done

# Piper is under the GPL, and only its benchmark needs it, so it is kept apart.
$(VENV)/.piper: | $(BIN)/python
	$(PIP) --no-deps --upgrade --target $(VENV)/piper piper-tts==1.8.0
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -c constraints.txt -e '.[torch,flax]'
	$(COMPILE)
	touch $@

# PyPI's torchaudio links to CUDA, and its models run without those libraries.
$(VENV)/.quick: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -c constraints.txt -e '.[torch,onnx,test]'
	$(PIP) --no-deps -c constraints.txt torchaudio==2.11.0
	rm -f $(VENV)/lib/python*/site-packages/torchaudio/lib/*.so
	$(COMPILE)
	touch $@

# openai-whisper asks for Triton, which it needs only on a GPU.
# transformers 4, the last with Flax classes, can't share an environment with transformers 5.
# The extra litert-export is kept apart too, so that the other tests run with today's pydantic and typing-extensions.
$(VENV)/.dev: $(VENV)/.quick tests/exporting/litert-export.txt
	$(PIP) -c constraints.txt -e '.[all,dev]'
	$(PIP) --no-deps -c constraints.txt openai-whisper
	$(PIP) --no-deps --upgrade --target $(VENV)/transformers4 transformers==4.57.6 'huggingface_hub<1' 'tokenizers==0.22.*'
	rm -rf $(VENV)/litert-export
	$(PIP) --no-deps --target $(VENV)/litert-export -r tests/exporting/litert-export.txt
	$(COMPILE)
	touch $@

# PaddleSpeech's U2Model builds only under paddle 3.1, so it gets an environment of its own.
ANSWERS := $(abspath ../shared/data/wenet/aishell_2021)

u2model: $(VENV)/.dev .venv-u2/.ready
	$(BIN)/portamento convert $(ANSWERS) out/u2model --to paddle --force
	.venv-u2/bin/python tests/families/wenet/u2model/check.py out/u2model $(ANSWERS)/expected.safetensors

.venv-u2/.ready: tests/families/wenet/u2model/requirements.txt
	$(PYTHON) -m venv .venv-u2
	.venv-u2/bin/python -m pip install --quiet -r $<
	.venv-u2/bin/python -m pip install --quiet --no-deps paddlespeech==1.5.0
	touch $@

# NeMo pins much, so it gets one too.
nemo: $(VENV)/.dev .venv-nemo/.ready
	PYTHONPATH=tests $(BIN)/python tests/families/parakeet/nemo_toolkit/write.py out/nemo
	.venv-nemo/bin/python tests/families/parakeet/nemo_toolkit/check.py out/nemo

.venv-nemo/.ready: tests/families/parakeet/nemo_toolkit/requirements.txt
	$(PYTHON) -m venv .venv-nemo
	.venv-nemo/bin/python -m pip install --quiet -r $<
	touch $@
