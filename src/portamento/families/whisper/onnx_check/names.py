"""The canonical layer behind each name that an exporter gives a graph's nodes."""

import re

from portamento.families.whisper.config import Config
from portamento.families.whisper.roles import roles_of

# What the exporters' wrappers add to a path, and what it stands for.
_WRAPPERS = {
    r"^model\.": "",
    r"^audioEncoder\b": "encoder",
    r"^textDecoder\b": "decoder",
    r"\[(\d+)\]": r".\1",
    r"\.(originalBlock|multiHeadAttention)\b": "",
}
_COUNTED = re.compile(r"(?P<name>[a-z_]+?)(?P<index>\.\d)?(_(?P<count>\d+))?")


class LayerNames:
    """For one graph. `side` is `encoder` or `decoder`."""

    def __init__(self, config: Config, side: str) -> None:
        roles = roles_of(config)
        self._roles = roles | {role: role for role in roles.values()}
        self._side = side

    def __call__(self, scope: str) -> str | None:
        for pattern, replacement in _WRAPPERS.items():
            scope = re.sub(pattern, replacement, scope)
        paths = (scope, f"{self._side}.{scope}", self._in_its_block(scope))
        return next((self._roles[path] for path in paths if path in self._roles), None)

    def _in_its_block(self, scope: str) -> str:
        """sherpa-onnx's script calls the decoder's layers from outside their blocks, so torch only counts them."""
        found = _COUNTED.fullmatch(re.sub(r"^mlp_\d+(\.mlp)?(\.\d)", r"mlp\2", scope))
        if found is None:
            return ""
        name, count = found["name"] + (found["index"] or ""), int(found["count"] or 0)
        if name in ("query", "out"):  # each block has two
            return f"decoder.blocks.{count // 2}.{'cross_attn' if count % 2 else 'attn'}.{name}"
        if name in ("key", "value"):  # those of the audio are in the encoder's graph
            return f"decoder.blocks.{count}.{'cross_attn' if self._side == 'encoder' else 'attn'}.{name}"
        return f"decoder.blocks.{count}.{name}"
