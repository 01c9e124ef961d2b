"""Each of NeMo's graphs, with NeMo's inputs and outputs. They have time last."""

import numpy as np

from portamento.backends.onnx.builder import Value
from portamento.families.parakeet.onnx.network import Network

_STATES = ("input_states_1", "input_states_2")


def _encoded(network: Network) -> tuple[Value, Value]:
    signal = network.graph.input("audio_signal", ["batch", network.config.features.mels, "frames"])
    return network.encoder(signal.transpose(0, 2, 1), network.graph.input("length", ["batch"], np.int64))


def ctc(network: Network) -> Network:
    scores = network.ctc(_encoded(network)[0])
    network.graph.output("logprobs", scores, ["batch", "encoded_frames", network.config.pieces + 1])
    return network


def encoder(network: Network) -> Network:
    encoded, lengths = _encoded(network)
    shape: list[int | str] = ["batch", network.config.encoder.width, "encoded_frames"]
    network.graph.output("outputs", encoded.transpose(0, 2, 1), shape)
    network.graph.output("encoded_lengths", lengths, ["batch"], np.int64)
    return network


def _heard(network: Network) -> Value:
    return network.graph.input("encoder_outputs", ["batch", network.config.encoder.width, "frames"]).transpose(0, 2, 1)


def _give_logits(network: Network, heard: Value, predicted: Value) -> None:
    rules = network.config.rules
    assert rules is not None
    shape: list[int | str] = ["batch", "frames", "steps", rules.labels + len(rules.durations)]
    network.graph.output("outputs", network.joint(heard, predicted), shape)


def _predictor_graph(network: Network, heard: Value | None) -> Network:
    """It goes on through the joint if it is given what that `heard`."""
    graph, head = network.graph, network.config.transducer
    assert head is not None
    state_shape: list[int | str] = [head.layers, "batch", head.width]
    targets = graph.input("targets", ["batch", "steps"], np.int32)
    lengths = graph.input("target_length", ["batch"], np.int32)
    predicted, *states = network.predictor(targets, *(graph.input(name, state_shape) for name in _STATES))
    if heard:
        _give_logits(network, heard, predicted)
    else:
        graph.output("outputs", predicted.transpose(0, 2, 1), ["batch", head.width, "steps"])
    graph.output("prednet_lengths", lengths, ["batch"], np.int32)
    for name, state in zip(_STATES, states, strict=True):
        graph.output(name.replace("input", "output"), state, state_shape)
    return network


def decoder(network: Network) -> Network:
    return _predictor_graph(network, None)


def decoder_joint(network: Network) -> Network:
    return _predictor_graph(network, _heard(network))


def joiner(network: Network) -> Network:
    assert network.config.transducer is not None
    heard = _heard(network)
    predicted = network.graph.input("decoder_outputs", ["batch", network.config.transducer.width, "steps"])
    _give_logits(network, heard, predicted.transpose(0, 2, 1))
    return network
