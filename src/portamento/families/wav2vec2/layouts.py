"""Recognise which library's names a checkpoint has, and find the recipe between those and the canonical ones."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from portamento.families.family import builtin_recipe
from portamento.families.wav2vec2.config import Config
from portamento.recipes.recipe import Recipe

RECIPES = Path(__file__).with_name("recipes")
HEAD_NAMES = {"ctc": "lm_head", "frames": "classifier"}

# For each layout: names that only it has, and the prefixes that its own classes put before them.
_MARKS = {
    "torchaudio": (r"encoder\.transformer\.(pos_conv_embed|layers\.\d+\.feed_forward)\..*", ("wav2vec2.",)),
    "fairseq": (
        r"encoder\.pos_conv\..*|feature_extractor\.conv_layers\.\d+\.0\.weight",
        ("w2v_encoder.w2v_model.",),
    ),
    "flax": (r"feature_extractor\.conv_layers\.\d+\.conv\.kernel", ("wav2vec2.", "hubert.", "wavlm.")),
    "transformers": (
        r"feature_extractor\.conv_layers\.\d+\.conv\.weight",
        ("wav2vec2.", "hubert.", "wavlm."),
    ),
}
_TRAITS = {
    "wavlm": r".*(gru_rel_pos|grep_linear).*",
    "folded": r".*(pos_conv_embed\.conv|pos_conv\.0)\.weight",
    "layer_norm": r".*conv_layers\.\d+\.2\.1\.weight",
    "pretraining": r"mask_generator\..*",
}


@dataclass(frozen=True)
class Naming:
    layout: str
    outer: str = ""
    """What a training wrapper put before every name."""
    base: str = ""
    """What the library puts before the names of everything but the head."""
    head: str = "lm_head"
    traits: frozenset[str] = frozenset()

    def recipe(self) -> Recipe:
        """From these names, less `outer`, to the canonical ones."""
        names = {"base": self.base, "head": self.head}
        return builtin_recipe(RECIPES / f"{self.layout}.yaml", names).for_variant(self.traits)


def naming_of(names: Iterable[str]) -> Naming | None:
    names = list(names)
    if not any("feature_extractor.conv_layers." in name for name in names):
        return None
    for layout, (mark, bases) in _MARKS.items():
        pattern = re.compile(rf"(|.*?\.)(?:{mark})")
        if prefixes := Counter(found[1] for name in names if (found := pattern.fullmatch(name))):
            prefix = prefixes.most_common(1)[0][0]
            base = next((base for base in bases if f".{prefix}".endswith(f".{base}")), "")
            outer = prefix.removesuffix(base)
            own = [name.removeprefix(outer) for name in names]
            traits = frozenset(trait for trait, sign in _TRAITS.items() if any(re.fullmatch(sign, n) for n in own))
            head = "classifier" if any(name.startswith("classifier.") for name in own) else "lm_head"
            return Naming(layout, outer, base, head, traits)
    return None


def naming_for(layout: str, config: Config) -> Naming:
    """The names that the library itself would save this model under."""
    base = f"{config.architecture}." if config.head and layout != "torchaudio" else ""
    traits = frozenset({"wavlm"} if config.architecture == "wavlm" else ())
    return Naming(layout, "", base, HEAD_NAMES[config.head or "ctc"], traits)
