"""Values to try in a port's config.json, against a reference that has none, such as a trace or a graph."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from portamento.mending.edits import NewSetting, Remedy
from portamento.model import Runner
from portamento.verification.streams import without_chunk
from portamento.verification.verdict import Verdict

_HEAD_COUNTS = (12, 16, 8, 4, 2, 6, 20, 1, 3, 32)
_ACTIVATIONS = ("gelu", "relu", "silu", "gelu_pytorch_tanh")


def shown_wrong(config: Mapping[str, Any], port: Runner, verdict: Verdict) -> Iterator[Remedy]:
    """The keys that hold the value of an attribute which a cause has mended, under a like name."""
    for mend in verdict._mends.values():
        for layer, settings in mend.settings.items():
            own = port.settings(without_chunk(layer))
            for attribute, value in settings.items():
                stems = {word[:3] for word in attribute.split("_") if word not in ("", "num")}
                for key, old in config.items():
                    if type(old) is type(value) and old == own.get(attribute) and any(stem in key for stem in stems):
                        yield (NewSetting("config.json", (key,), old, value),)


def usual_values(config: Mapping[str, Any], verdict: Verdict) -> Iterator[Remedy]:
    """For the settings that no weight's shape shows."""
    causes = {fault.cause for fault in verdict.divergences}
    in_attention = any(re.search("attention|attn", fault.port_layer) for fault in verdict.divergences)
    for key, old in config.items():
        values: tuple[Any, ...] = ()
        if type(old) is str and re.search(r"_act$|activation|act_fn", key) and "another activation" in causes:
            values = _ACTIVATIONS
        elif type(old) is int and key.endswith("heads") and in_attention:
            values = _HEAD_COUNTS
        elif type(old) is bool and re.search("norm|scale", key) and verdict.layers:
            values = (not old,)
        yield from ((NewSetting("config.json", (key,), old, new),) for new in values if new != old)
