"""The keys of a config outside the network's own sections: which we use, which only training reads, and the rest.

Both libraries ignore a key that they don't know. A fork may not, so such a key is kept, and named.
"""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from portamento.families.wenet.options import part

_KEYS = yaml.safe_load(Path(__file__).with_name("keys.yaml").read_text("utf-8"))
_NETWORK = ("encoder_conf", "decoder_conf", "model_conf")


def _unknown_inside(settings: dict[str, Any], section: str) -> list[str]:
    return [f"{section}.{key}" for key in part(settings, section) if key not in _KEYS["inside"][section]]


def unknown_notes(settings: dict[str, Any], path: Path) -> Iterator[str]:
    known = set(chain(_KEYS["used"], _KEYS["training"], *_KEYS["only_in"].values()))
    keys = [str(key) for key in settings if key not in known]
    keys += [key for section in _KEYS["inside"] for key in _unknown_inside(settings, section)]
    if keys:
        yield f"{path.name} has keys that Portamento doesn't know, and didn't apply: {', '.join(keys)}."


def with_the_rest(written: dict[str, Any], source: dict[str, Any], library: str) -> dict[str, Any]:
    """`written`, and those of the source's other keys that `library` can take."""
    foreign = (keys for name, keys in _KEYS["only_in"].items() if name != library)
    settled = set(chain(written, _KEYS["used"], *foreign))
    rest = {key: value for key, value in source.items() if key not in settled}
    taken = _KEYS["in_the_network"][library]
    sections = {
        name: written[name] | {key: value for key, value in part(source, name).items() if key in taken}
        for name in _NETWORK
    }
    return written | sections | rest


def left_out(source: dict[str, Any], written: dict[str, Any]) -> list[str]:
    """The source's keys that are neither read into the model nor in `written`."""
    keys = [str(key) for key in source if key not in _KEYS["used"] and key not in written]
    unread = set(chain(*_KEYS["in_the_network"].values()))
    for name in _NETWORK:
        keys += [f"{name}.{key}" for key in part(source, name) if key in unread and key not in part(written, name)]
    return keys + _unknown_inside(source, "cmvn_conf")


def left_out_notes(keys: list[str]) -> list[str]:
    return [f"These settings have no place in this target, and were left out: {', '.join(keys)}."] if keys else []
