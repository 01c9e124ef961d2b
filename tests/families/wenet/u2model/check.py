"""Load a port in PaddleSpeech's own U2Model, and hold it to what WeNet computed. Run by `make u2model`."""

import os
import sys
import warnings
from unittest.mock import MagicMock

import numpy as np
import paddle
import yaml
from safetensors.numpy import load_file


def transcribe(model, config):
    """From samples to text, with the keys of the config that PaddleSpeech's command line reads."""
    from paddlespeech.audio.transform.transformation import Transformation
    from paddlespeech.s2t.frontend.featurizer.text_featurizer import TextFeaturizer

    first = config.preprocess_config.process[0]
    samples = np.random.default_rng(0).normal(0, 3000, first["fs"]).astype(np.int16)
    feats = Transformation(config.preprocess_config)(samples, train=False)
    assert feats.shape == (1 + (len(samples) - first["win_length"]) // first["n_shift"], config.input_dim)
    words = TextFeaturizer(config.unit_type, config.vocab_filepath, config.spm_model_prefix)
    batch = paddle.to_tensor(feats[None]), paddle.to_tensor([len(feats)])
    (text,), _ = model.decode(*batch, text_feature=words, **config.decode)
    assert text
    return text


def main(port, answers):
    expected = load_file(answers)
    os.chdir(port)  # the config names its files from there, and importing PaddleSpeech writes a log
    warnings.simplefilter("ignore")  # one for each missing tensor, which are checked below
    sys.modules["paddlespeech_ctcdecoders"] = MagicMock()  # or importing PaddleSpeech runs pip
    from paddlespeech.s2t.models.u2 import U2Model
    from yacs.config import CfgNode

    with open("config.yaml") as file:  # noqa: PTH123
        config = CfgNode(yaml.safe_load(file))
    model = U2Model.from_config(config)
    missing, unexpected = model.set_state_dict(paddle.load("model.pdparams"))
    missing = [name for name in missing if ".concat_linear" not in name]  # built always, used only by concat_after
    assert not missing and not unexpected, (missing, unexpected)
    model.eval()
    batch = [paddle.to_tensor(expected[name]) for name in ("feats", "feats_lengths", "targets", "target_lengths")]
    hidden, valid = model.encoder(*batch[:2])[0], expected["encoder_mask"][:, 0]
    pairs = {
        "encoder_out": (hidden.numpy()[valid], expected["encoder_out"][valid]),
        "ctc_log_probs": (model.ctc.log_softmax(hidden).numpy()[valid], expected["ctc_log_probs"][valid]),
    }
    for name, loss in zip(("loss", "loss_att", "loss_ctc"), model(*batch), strict=True):
        pairs[name] = loss.numpy().item(), expected[name].item()
    for name, (found, wanted) in pairs.items():
        print(f"{name:<16}{np.abs(found - wanted).max():.1e}")
        np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=0, equal_nan=False)
    print(f"{'transcript':<16}{transcribe(model, config)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
