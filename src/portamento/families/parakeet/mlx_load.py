"""Run a checkpoint in parakeet-mlx itself."""

from importlib.metadata import version
from typing import Any

import mlx.core as mx
from parakeet_mlx.utils import from_config

from portamento.backends.harness import Harness
from portamento.backends.mlx.arrays import to_mlx
from portamento.backends.mlx.runner import MlxRunner
from portamento.errors import PortamentoError
from portamento.families.parakeet.config import CTC_HEAD, Config
from portamento.families.parakeet.driving import CTC_OUTPUT, FRAME_COUNTS, auxiliary_outputs
from portamento.families.parakeet.read import nemo_tree
from portamento.model import Arrays, CannotRun, Model, Runner
from portamento.model.runner import model_errors
from portamento.model.transducer import ENCODED
from portamento.tensors.dtypes import FLOAT32


def load(model: Model) -> Any:
    """In float32, where its users get bfloat16 unless they ask."""
    weights = [(name, to_mlx(tensor.read().astype(FLOAT32))) for name, tensor in model.checkpoint.items()]
    try:
        with model_errors():
            network = from_config(dict(nemo_tree(model)))
            network.load_weights(weights)
    except CannotRun as error:
        raise PortamentoError(f"parakeet-mlx can't load this model ({error})", "Check its config.json.") from error
    return network


class _Unpadded(MlxRunner):
    def declines(self, inputs: Arrays) -> str:
        padded = "feats" in inputs and inputs["feats_lengths"].min() < inputs["feats"].shape[1]
        return "parakeet-mlx masks no padding" if padded else ""


def runner(model: Model, device: str | None) -> Runner:
    config: Config = model.config
    network = load(model)
    ctc_head = "ctc_decoder" if hasattr(network, "joint") else "decoder"

    def drive(network: Any, **inputs: mx.array) -> dict[str, mx.array]:
        if ENCODED not in inputs:
            encoded, lengths = network.encoder(inputs["feats"])
            scores = {CTC_OUTPUT: getattr(network, ctc_head)(encoded)} if config.ctc else {}
            return scores | {ENCODED: encoded, FRAME_COUNTS: lengths}
        # Its LSTM takes a batch for its steps, and so is right only for one token of one item, as it decodes.
        items = []
        for item in range(len(inputs["targets"])):
            state = inputs["h"][:, item : item + 1], inputs["c"][:, item : item + 1]
            steps = []
            for token in inputs["targets"][item]:
                predicted, state = network.decoder(token[None, None], state)
                steps.append(predicted)
            items.append((mx.concatenate(steps, axis=1), *state))
        predicted, h, c = zip(*items, strict=True)
        logits = network.joint(inputs[ENCODED], mx.concatenate(predicted))
        return {"joint_logits": logits, "h": mx.concatenate(h, axis=1), "c": mx.concatenate(c, axis=1)}

    paths = {role: role.replace("ctc_decoder", ctc_head) if role == CTC_HEAD else role for role in config.layer_paths()}
    harness = Harness(
        f"parakeet-mlx {version('parakeet-mlx')} in float32",
        device=device,
        owned=True,
        forward=drive,
        layers={path: (path, role) for role, path in paths.items() if not role.startswith("decoder.prediction")},
        auxiliary=auxiliary_outputs(config.heads),
    )
    return _Unpadded(network, harness)
