"""A runtime that computes other features than the model was trained on: say what that changes."""

from dataclasses import replace

import numpy as np

from portamento.model import LoadedModel
from portamento.speech.features import network_inputs
from portamento.speech.listen import WHOLE_SECONDS, greedy_transcript
from portamento.verification.probe import Probe


def what_they_change(port: LoadedModel, probe: Probe) -> tuple[str, ...]:
    """The networks were compared on equal features, so this is told, and fails nothing."""
    own = port.own_features
    if own is None or port.front_end is None or port.vocabulary is None:
        return ()
    clip = probe.clips(port.front_end, port.least_samples)[0]
    samples = clip.samples[: WHOLE_SECONDS * port.front_end.sample_rate]
    trained_on, computed = network_inputs(port.front_end, [samples])["feats"][0], own.compute(samples)
    frames = min(len(trained_on), len(computed))
    gap = np.abs(trained_on[:frames] - computed[:frames]).mean()
    in_its_runtime = replace(port, transducer=port.transducer and port.transducer.as_its_runtime_decodes())
    before, after = (
        greedy_transcript(model, {"feats": features[None], "feats_lengths": np.array([len(features)])})
        for model, features in ((port, trained_on), (in_its_runtime, computed))
    )
    change = "the text stays the same" if before == after else f'the text becomes "{after}"'
    return (
        f"Both networks got the reference's features. {own.runtime} has its own front end, with {own.difference}. "
        f"On {clip.name} its features differ by {gap:.2f} on average, and {change}.",
    )
