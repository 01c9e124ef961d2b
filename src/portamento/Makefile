
# PaddleSpeech's U2Model builds only under paddle 3.1, so it gets an environment of its own.
ANSWERS := $(abspath ../shared/data/wenet/aishell_2021)

u2model: $(VENV)/.dev .venv-u2/.ready
	$(BIN)/portamento convert $(ANSWERS) out/u2model --to paddle --force
	.venv-u2/bin/python tests/u2model/check.py out/u2model $(ANSWERS)/expected.safetensors

.venv-u2/.ready: tests/u2model/requirements.txt
	$(PYTHON) -m venv .venv-u2
	.venv-u2/bin/python -m pip install --quiet -r $<
	.venv-u2/bin/python -m pip install --quiet --no-deps paddlespeech==1.5.0
	touch $@
