from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from live_models import X, build, chain, in_every_framework, linear, runner_of, tapped
from support import close
from torch import nn

from portamento.backends.live import runner_for
from portamento.backends.modules import Harness
from portamento.model import PLAIN, Overrides


@in_every_framework
def test_every_kind_of_value_is_an_output(framework):
    def forward(self, x):
        state = SimpleNamespace(hidden=self.first(x), steps=3, owner=self, _calls=1)
        state.itself = state
        numbers = {"frames": 5, "score": 0.25, "done": True, "ids": [4, 2], "no_ids": [], "phase": 1j}
        return {"y": chain(self, x), "text": "né", "mean": np.float32(2), "absent": None, "state": state, **numbers}

    runner = runner_of(build(framework, forward))
    outputs = runner.run({"0": X})
    assert next(iter(outputs)) == "y"
    close(outputs.pop("y"), linear("second", linear("first", X)))
    close(outputs.pop("state.hidden"), linear("first", X))
    assert {name: (values.tolist(), values.dtype.name) for name, values in outputs.items()} == {
        "text": ([110, 195, 169], "uint8"),
        "mean": (2, "float32"),
        "state.steps": (3, "int64"),
        "frames": (5, "int64"),
        "score": (0.25, "float64"),
        "done": (True, "bool"),
        "ids": ([4, 2], "int64"),
        "no_ids": ([], "int64"),
        "phase": (1j, "complex128"),
    }
    assert runner.listed == {"ids", "no_ids"} and not runner.auxiliary


def test_packed_sparse_and_yielded_tensors():
    def forward(self, x):
        yield nn.utils.rnn.pack_padded_sequence(x, [5, 3], batch_first=True)
        yield x.to_sparse()

    outputs = runner_of(build("torch", forward)).run({"0": X})
    assert list(outputs) == ["0.data", "0.batch_sizes", "1"] and np.array_equal(outputs["1"], X)


def library_output(self, x):
    from transformers import DynamicCache
    from transformers.utils import ModelOutput

    fields = ("loss", "logits", "past_key_values", "hidden_states", "durations")
    kind = make_dataclass("Output", [(name, object, None) for name in fields], bases=(ModelOutput,))
    cache = DynamicCache()
    cache.update(x[:, None], x[:, None], 0)
    return kind(loss=x.sum(), logits=chain(self, x), past_key_values=cache, hidden_states=(x,), durations=x)


def test_a_librarys_own_fields_are_auxiliary():
    runner = runner_of(build("torch", library_output))
    main, *others = runner.run({"0": X})
    cache = {"past_key_values.layers.0.keys", "past_key_values.layers.0.values"}
    assert main == "logits" and set(others) - runner.auxiliary == {"durations"}
    assert runner.auxiliary >= {"loss", "hidden_states.0", *cache}


@pytest.mark.parametrize("repack", [dict, lambda output: output.to_tuple()])
def test_the_same_fields_in_the_users_own_container_all_count(repack):
    runner = runner_of(build("torch", lambda self, x: repack(library_output(self, x))))
    assert len(runner.run({"0": X})) >= 5 and not runner.auxiliary


def test_the_main_output_is_never_auxiliary():
    from transformers.modeling_outputs import Wav2Vec2BaseModelOutput

    runner = runner_of(build("torch", lambda self, x: Wav2Vec2BaseModelOutput(extract_features=x, attentions=(x,))))
    runner.run({"0": X})
    assert runner.auxiliary == {"attentions.0"}


def test_a_harness_names_auxiliary_outputs():
    runner = runner_for(build("torch", lambda self, x: {"y": x, "cache": (x, x)}), Harness(auxiliary={"cache"}))
    runner.run({"0": X})
    assert runner.auxiliary == {"cache", "cache.0", "cache.1"}


def test_a_complex_layer_is_tapped_and_differentiated():
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.fft.rfft(x)

    runner = runner_of(build("torch", lambda self, x: self.spectrum(self.first(x)), spectrum=Spectrum()))
    close(tapped(runner, PLAIN)["spectrum"], np.fft.rfft(linear("first", X)))
    assert tapped(runner, Overrides(dtype=np.dtype("float64")))["spectrum"].dtype == np.complex128
    assert runner.gradients({"0": X})[1]["first.weight"].any()


@in_every_framework
def test_inputs_are_named_after_the_parameters(framework):
    constants = {}
    runner = runner_of(build(framework, lambda self, audio, gain, state: audio * gain + state[1]), constants)
    constants["1"] = 3.0
    inputs = {"0": X, "2.0": X, "2.1": X}
    assert runner.input_names(inputs) == {"0": "audio", "2.0": "state.0", "2.1": "state.1"}
    close(runner.run(inputs)["output"], 4 * X)


def test_names_that_the_model_knows_stay_and_others_go_in_order():
    runner = runner_of(build("torch", lambda self, audio, mask: audio))
    assert runner.input_names({"mask": X, "audio": X}) == {"mask": "mask", "audio": "audio"}
    assert runner.input_names({"a": X, "b": X}) == {"a": "audio", "b": "mask"}
    assert runner_of(torch.jit.script(nn.Linear(8, 8))).input_names({"0": X}) == {"0": "input"}
