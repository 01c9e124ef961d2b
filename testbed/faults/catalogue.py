"""The ports: each wrong one with the layer and the cause that a reader should be told, and the right ones."""

import copy
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers

import portamento
from testbed.faults import twins
from testbed.faults.twins import flax_port, paddle_port, reference
from testbed.weights import shaken

_FILES = tempfile.TemporaryDirectory(prefix="portamento-faults-")


@dataclass(frozen=True)
class Port:
    architecture: str
    kind: str
    """Empty for a right port. Otherwise, words that the reported cause must have."""
    layer: str
    build: Callable[[], tuple]
    """The reference, the port and the inputs."""


def _library(name, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return shaken(kind(kind.config_class(**settings)))


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def bert(**more):
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}
    model = _library(
        "BertForMaskedLM", **sizes | {"vocab_size": 50, "initializer_range": 0.2, "tie_word_embeddings": False} | more
    )
    mask = (torch.arange(14) < torch.tensor([[14], [9]])).long()
    return model, {"input_ids": (_noise(2, 14).abs() * 12).long() * mask, "attention_mask": mask}


def whisper(**more):
    sizes = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 1, "max_source_positions": 20, "num_mel_bins": 16}
    sizes |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    return _library("WhisperModel", **sizes | {"init_std": 0.2} | more).encoder, (_noise(1, 16, 40),)


def ast(**more):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    sizes |= {"num_mel_bins": 36, "max_length": 46, "num_labels": 7, "initializer_range": 0.2}
    return _library("ASTForAudioClassification", **sizes | more), (_noise(2, 46, 36) + 1,)


def hifigan(**more):
    sizes = {
        "model_in_dim": 10,
        "upsample_initial_channel": 16,
        "upsample_rates": [2, 2],
        "upsample_kernel_sizes": [4, 4],
    }
    sizes |= {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3]], "normalize_before": False}
    return _library("SpeechT5HifiGan", **sizes | {"initializer_range": 0.15} | more), (_noise(1, 20, 10),)


class Recurrent(torch.nn.Module):
    """torch's own composite layers, with one module called twice."""

    def __init__(self):
        super().__init__()
        self.lstm, self.shared = torch.nn.LSTM(10, 24, batch_first=True), torch.nn.Linear(24, 24)
        self.attention, self.head = torch.nn.MultiheadAttention(24, 4, batch_first=True), torch.nn.Linear(24, 9)

    def forward(self, x):
        x = self.shared(self.shared(self.lstm(x)[0]).tanh())
        return self.head(x + self.attention(x, x, x)[0])


def recurrent():
    torch.manual_seed(0)
    return shaken(Recurrent()), (_noise(2, 17, 10),)


def small():
    return reference(), twins.inputs()


def exported(model, inputs, **options):
    path = Path(tempfile.mkdtemp(dir=_FILES.name), "model.onnx")
    names = [f"in{n}" for n in range(len(inputs))]
    axes = {name: dict(enumerate(("batch", "time")[: np.ndim(x)])) for name, x in zip(names, inputs, strict=True)}
    with warnings.catch_warnings(action="ignore"):
        arguments = tuple(map(torch.as_tensor, inputs))
        torch.onnx.export(model, arguments, path, dynamo=False, input_names=names, dynamic_axes=axes, **options)
    return path


def traced(model, inputs):
    return portamento.trace(model, Path(tempfile.mkdtemp(dir=_FILES.name), "trace"), inputs).output


def _nth(model, kind, index, square=False):
    found = [name for name, module in model.named_modules() if isinstance(module, kind)]
    return [name for name in found if not square or len(set(model.get_submodule(name).weight.shape)) == 1][index]


def _hook(change):
    return lambda module, _: module.register_forward_hook(lambda *seen: change(seen[2]))


def _weights(change, leaf="weight"):
    return lambda module, _: getattr(module, leaf).data.copy_(change(getattr(module, leaf).data.clone()))


def _swap(module, model):
    other = [
        m
        for m in model.modules()
        if type(m) is type(module) and m.weight.shape == module.weight.shape and m is not module
    ][-1]
    module.weight, other.weight = other.weight, module.weight


def _permute(module, _):
    order = torch.randperm(len(module.weight), generator=torch.Generator().manual_seed(0))
    module.weight.data, module.bias.data = module.weight.data[order], module.bias.data[order]


def planted(make, layer, change, wrap_reference=None, wrap_port=None):
    def build():
        model, inputs = make()
        port = copy.deepcopy(model)
        change(port.get_submodule(layer), port)
        return (
            wrap_reference(model, inputs) if wrap_reference else model,
            wrap_port(port, inputs) if wrap_port else port,
            inputs,
        )

    return build


def _everywhere():
    """The same faults in each architecture, at places chosen by layer type."""
    linear, norm, conv = torch.nn.Linear, torch.nn.LayerNorm, (torch.nn.Conv1d, torch.nn.Conv2d)
    faults = [
        ("transposed", linear, 0, _weights(lambda w: w.T)),
        ("transposed", linear, -1, _weights(lambda w: w.T.reshape(w.shape))),
        ("flipped", conv, -1, _weights(lambda w: w.flip(-1))),
        ("swapped", norm, 0, _swap),
        ("random", linear, 2, _weights(lambda w: 0.1 * _noise(*w.shape))),
        ("zero", linear, -2, _weights(torch.zeros_like)),
        ("bias", linear, -1, _weights(torch.zeros_like, "bias")),
        ("epsilon", norm, 1, lambda module, _: setattr(module, "eps", 1e-3)),
        ("scale", linear, 3, _hook(lambda y: y * 1.01)),
        ("offset", norm, -1, _hook(lambda y: y + 0.003)),
        ("shift", conv, 0, _hook(lambda y: y.roll(1, -1))),
        ("permuted", linear, -1, _permute),
    ]
    for make in (small, bert, whisper, ast, hifigan):
        model = make()[0]
        for number, (kind, types, index, change) in enumerate(faults):
            if any(isinstance(module, types) for module in model.modules()):
                layer = _nth(model, types, index, square=number == 0)
                if not (make is ast and kind == "shift"):  # its patches are only 4 wide
                    yield Port(make.__name__, kind, layer, planted(make, layer, change))


def _configured(make, **settings):
    def build():
        (model, inputs), port = make(), make(**settings)[0]
        port.load_state_dict(model.state_dict())
        return model, port, inputs

    return build


def _twin(port, *slips, change=None):
    def build():
        model = port(*slips)
        if change:
            change(model)
        return reference(), model, twins.inputs()

    return build


def _as_onnx(*slips):
    return exported(reference(*slips), twins.inputs())


def _as_trace(*slips):
    return traced(reference(*slips), twins.inputs())


def _overflowing(in_half):
    def build():
        model = reference()
        model.blocks[1].up.weight.data *= 4e4
        port = copy.deepcopy(model)
        if not in_half:
            port.blocks[1].up.register_forward_hook(lambda *seen: seen[2].half().to(seen[2].dtype))
        return model, port.half() if in_half else port, twins.inputs()

    return build


def _set(variable, change):
    variable.set_value(change(variable.numpy()).copy() if hasattr(variable, "numpy") else change(variable[...]))


def _thirds(module, _):
    for tensor in (module.in_proj_weight, module.in_proj_bias):
        tensor.data = tensor.data.roll(24, 0)


def wrong_ports():
    yield from _everywhere()
    block, attention = "blocks.1", "blocks.1.attention"
    slips = {
        "heads": ("head count", attention),
        "qk": ("q, k, v order", attention),
        "scores": ("scale", attention),
        "mask": ("padding", attention),
        "gelu": ("activation", block),
        "dropout": ("training", block),
        "branch": ("scale", block),
        "shift": ("shift", "conv"),
        "normalise": ("normalisation", "conv"),
        "eps": ("epsilon", f"{block}.norm2"),
        "silu": ("activation", block),
        "bias": ("bias", f"{block}.down"),
    }
    for name, port, chosen in (
        ("small", reference, "heads qk scores mask gelu dropout branch shift normalise"),
        ("small, Paddle", paddle_port, "heads mask shift eps silu bias"),
        ("small, Flax", flax_port, "mask gelu shift eps"),
        ("small, ONNX", _as_onnx, "mask gelu branch normalise"),
        ("small, trace", _as_trace, "shift branch normalise"),
    ):
        yield from (Port(name, *slips[slip], _twin(port, slip)) for slip in chosen.split())
    yield Port("small", "training", "bn", _twin(reference, change=lambda m: m.train()))
    yield Port("small", "overflow", f"{block}.up", _overflowing(False))
    yield Port("small", "overflow", f"{block}.up", _overflowing(True))
    for kind, layer, change in (
        ("transposed", f"{attention}.out", lambda m: _set(m.layers[1].mha.merge.weight, np.transpose)),
        ("flipped", "conv", lambda m: _set(m.front.weight, lambda w: w[..., ::-1])),
        ("initial", "bn", lambda m: _set(m.front_norm._variance, np.ones_like)),
        ("training", "bn", lambda m: m.train()),
    ):
        yield Port("small, Paddle", kind, layer, _twin(paddle_port, change=change))
    for kind, layer, change in (
        ("transposed", "head", lambda m: _set(m.out.kernel, lambda w: w.T.reshape(w.shape))),
        ("zero", f"{block}.up", lambda m: _set(m.stack[1].widen.kernel, lambda w: w * 0)),
        ("training", "bn", lambda m: m.train()),
    ):
        yield Port("small, Flax", kind, layer, _twin(flax_port, change=change))
    turn = _weights(lambda w: w.T)
    yield Port(
        "small, ONNX", "transposed", f"{attention}.out", planted(small, f"{attention}.out", turn, None, exported)
    )
    yield Port(
        "small, traced reference", "transposed", f"{attention}.out", planted(small, f"{attention}.out", turn, traced)
    )
    yield Port("small, traced reference", "swapped", "blocks.0.norm1", planted(small, "blocks.0.norm1", _swap, traced))
    yield Port("bert", "head count", "bert.encoder.layer.0.attention.self", _configured(bert, num_attention_heads=2))
    yield Port(
        "bert",
        "activation",
        "bert.encoder.layer.0.intermediate.intermediate_act_fn",
        _configured(bert, hidden_act="gelu_new"),
    )
    yield Port("bert", "epsilon", "bert.embeddings.LayerNorm", _configured(bert, layer_norm_eps=1e-5))
    yield Port("bert", "training", "bert.embeddings.dropout", planted(bert, "", lambda m, _: m.train()))
    yield Port("whisper", "head count", "layers.0.self_attn", _configured(whisper, encoder_attention_heads=8))
    yield Port("whisper", "activation", "layers.0.activation_fn", _configured(whisper, activation_function="relu"))
    yield Port("hifigan", "activation", "upsampler.0", _configured(hifigan, leaky_relu_slope=0.2))
    yield Port("hifigan", "flipped", "upsampler.1", planted(hifigan, "upsampler.1", _weights(lambda w: w.flip(-1))))
    yield Port("recurrent", "q, k, v order", "attention", planted(recurrent, "attention", _thirds))
    # Not planted: torch's older exporter really does fix this attention's length.
    yield Port("recurrent, ONNX", "one length", "attention", planted(recurrent, "", lambda *_: None, None, exported))
    yield Port("recurrent", "transposed", "shared", planted(recurrent, "shared", turn))
    yield Port("recurrent", "transposed", "attention", planted(recurrent, "attention.out_proj", turn))
    yield Port("recurrent", "zero", "lstm", planted(recurrent, "lstm", _weights(torch.zeros_like, "bias_hh_l0")))


def _fuse(model, _):
    model.conv, model.bn = torch.nn.utils.fuse_conv_bn_eval(model.conv, model.bn), torch.nn.Identity()


def right_ports():
    def same(module, model):
        pass

    for make in (small, bert, whisper, ast, hifigan, recurrent):
        yield Port(make.__name__, "", "", planted(make, "", same))
        yield Port(f"{make.__name__}, traced reference", "", "", planted(make, "", same, traced))
    for make in (bert, whisper, ast):
        yield Port(f"{make.__name__}, eager attention", "", "", _configured(make, attn_implementation="eager"))
    for make in (small, hifigan):
        yield Port(f"{make.__name__}, ONNX", "", "", planted(make, "", same, None, exported))
    yield Port("small, conv and norm fused", "", "", planted(small, "", _fuse))
    yield Port("small, bfloat16", "", "", planted(small, "", lambda m, _: m.bfloat16()))
    yield Port("small, float16", "", "", planted(small, "", lambda m, _: m.half()))
    makers = {"torch": reference, "Paddle": paddle_port, "Flax": flax_port, "ONNX": _as_onnx}
    for a, b in ("torch", "Paddle"), ("torch", "Flax"), ("Paddle", "torch"), ("Flax", "Paddle"), ("ONNX", "Flax"):
        yield Port(f"small, {a} to {b}", "", "", lambda a=a, b=b: (makers[a](), makers[b](), twins.inputs()))
