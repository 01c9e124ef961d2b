"""What the canonical tensors' shapes say about the config.

Where several tensors speak of one size the majority wins, so that the check that follows names the odd one out.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from portamento.families.wav2vec2.config import POSITIONS
from portamento.tensors import Tensor


def derive(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    def size(*votes: tuple[str, int], default: int = 1) -> int:
        found = Counter(
            tensor.shape[axis]
            for pattern, axis in votes
            for name, tensor in tensors.items()
            if axis < len(tensor.shape) and re.fullmatch(pattern, name)
        )
        return found.most_common(1)[0][0] or default if found else default

    def indices(pattern: str) -> set[int]:
        return {int(found[1]) for name in tensors if (found := re.match(pattern, name))}

    def count(pattern: str) -> int:
        return min(max(indices(pattern), default=0) + 1, len(tensors))

    conv = r"feature_extractor\.conv_layers\."
    convs = count(conv + r"(\d+)\.")
    width = size((r"encoder\..*layer_norm\.\w+", 0))
    sizes = {
        "conv_widths": tuple(size((rf"{conv}{n}\..*", 0), (rf"{conv}{n + 1}\.conv\.weight", 1)) for n in range(convs)),
        "kernels": tuple(size((rf"{conv}{n}\.conv\.weight", 2)) for n in range(convs)),
        "conv_bias": 2 * len(indices(conv + r"(\d+)\.conv\.bias")) > convs,
        "extractor_norm": "layer" if 2 * len(indices(conv + r"(\d+)\.layer_norm") - {0}) >= convs else "group",
        "width": width,
        "layers": count(r"encoder\.layers\.(\d+)\."),
        "feed_forward": size((r".*intermediate_dense\.\w+", 0), (r".*output_dense\.weight", 1)),
        "position_kernel": size((rf"{POSITIONS}\.weight_[vg]", 2)),
        "position_groups": max(width // size((rf"{POSITIONS}\.weight_v", 1), default=width), 1),
        "projection_norm": any(name.startswith("feature_projection.layer_norm.") for name in tensors),
        "labels": size((r"head\.\w+", 0), default=0),
    }
    if any("gru_rel_pos" in name or "rel_attn_embed" in name for name in tensors):
        sizes["heads"] = size((r".*gru_rel_pos_const", 1), (r".*rel_attn_embed\.weight", 1))
        sizes["buckets"] = size((r".*rel_attn_embed\.weight", 0), default=320)
    return sizes
