"""Call the graphs as their consumer does, and hold them to themselves. That takes no reference, and no framework."""

import numpy as np

from portamento.backends.onnx.runner import OnnxRunner
from portamento.families.whisper.config import Config
from portamento.families.whisper.onnx_check.consumer import Consumer, GraphRuntime
from portamento.model import CannotRun, Divergence, Overrides, Prompt
from portamento.tasks.signal import error_ratio
from portamento.tensors import Array

_WORDS = (1000, 2000, 3000)  # any tokens of text
_SAME = 1e-3  # of the values' size: far above float32's noise, and far below what a wrong position does
_BEFORE_ATTENTION = "encoder.layers.0.self_attn_layer_norm"
_FIXED_SHAPES = (
    "Export it again with its lengths left free. With torch 2.9 or later, a script that passes dynamic_axes "
    "needs torch.onnx.export(..., dynamo=False)."
)


def _text(runtime: GraphRuntime) -> tuple[list[int], list[int]]:
    """An opening, and what follows it."""
    opening = runtime.ids.opening(Prompt(next(iter(runtime.ids.languages), None)))
    words = [token % runtime.config.vocabulary for token in _WORDS]
    return opening, words[: max(runtime.most_tokens - len(opening), 1)]


def failure_in_use(consumer: Consumer, runtime: GraphRuntime) -> Divergence | None:
    """The first step has several tokens or only one, and each later step has one."""
    opening, words = _text(runtime)
    doing = f"features of {consumer.short_frames} frames"
    try:
        encoded, _ = consumer.on_trial(runtime)
        doing = "a text's first token"
        runtime.steps(encoded)(opening[:1])
        doing = f"the {len(opening)} tokens that open a text"
        step = runtime.steps(encoded)
        step(opening)
        doing = "a later token, with the caches"
        step(words[:1])
    except CannotRun as error:
        evidence = [f"{consumer.name} hands it {doing}, and {error}"]
        if consumer.hides_errors:
            evidence.append(f"{consumer.name} only logs such an error, and gives an empty transcript.")
        fixed = any(word in str(error) for word in ("Reshape", "Expand", "broadcast"))
        fix = _FIXED_SHAPES if fixed else "Check the settings beside the graphs, or export it again."
        return Divergence("decoding", "a graph that fails in use", fix, tuple(evidence))
    return None


def fault_in_caches(consumer: Consumer, runtime: GraphRuntime) -> Divergence | None:
    """For graphs that compute in float32."""
    opening, words = _text(runtime)
    encoded, audio = consumer.on_trial(runtime)
    decoder = runtime.sessions[1]
    given = consumer.whole_text(np.array([[*opening, *words[:-1]]]), audio, decoder.inputs)
    output = "logits" if "logits" in decoder.outputs else decoder.outputs[0]
    whole = decoder.run(given, [output])[0][0, -len(words) :]
    share = error_ratio(whole, runtime.forced(encoded, opening, words))
    if not share > _SAME:
        return None
    evidence = f"Its logits for a whole text, and for the same a token at a time, differ by {share:.2g} of their size."
    fix = "Look at the caches, at the position that each new token gets, and at the mask."
    return Divergence("decoding", "cached decoding", fix, (evidence,))


def fault_in_short_features(encoder: OnnxRunner, config: Config, frames: int) -> Divergence | None:
    """Up to the first attention, a frame depends on its neighbours and its position, and not on the length."""
    if _BEFORE_ATTENTION not in encoder.layers:
        return None
    features = np.random.default_rng(0).uniform(-1, 1, (1, config.features.mels, config.features.frames))
    heard: list[Array] = []
    until = Overrides(until=_BEFORE_ATTENTION, only=frozenset([_BEFORE_ATTENTION]))
    for length in (config.features.frames, frames):
        given = dict.fromkeys(encoder.inputs, features[..., :length])
        encoder.run(given, lambda _, values: heard.append(values[:, : frames // 2 - 1]), until)
    whole, short = heard
    if whole.shape == short.shape and not error_ratio(whole, short) > _SAME:
        return None
    evidence = f"On {frames} frames, {_BEFORE_ATTENTION} doesn't start as it does on a whole window that starts alike."
    fix = "Give short features the first rows of the position table."
    return Divergence("encoder.embed_positions", "wrong on short features", fix, (evidence,))
