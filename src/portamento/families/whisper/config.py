"""What a Whisper model is, apart from its weights, and the canonical names: transformers', less `model.`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from portamento.families.whisper.ids import SpecialIds
from portamento.families.whisper.tokenizer import Tokenizer
from portamento.model import Prompt
from portamento.speech.log_mel import LogMel
from portamento.tensors import Shape

FAMILY = "whisper"
EMBEDDING = "decoder.embed_tokens.weight"
OUTPUT_LAYER = "proj_out.weight"
"""Only an untied model has it."""
ENCODER_POSITIONS = "encoder.embed_positions.weight"
DECODER_POSITIONS = "decoder.embed_positions.weight"

_HIDDEN = {"hidden": True}  # from `inspect`


@dataclass(frozen=True)
class Stack:
    """The encoder's sizes, or the decoder's."""

    layers: int
    heads: int
    hidden: int
    """Inside each feed-forward."""
    positions: int


@dataclass(frozen=True)
class Generation:
    """How text is decoded. None stands for what the files don't state."""

    suppressed: tuple[int, ...] | None = None
    suppressed_first: tuple[int, ...] | None = None
    """Only for the first token of a text."""
    alignment_heads: tuple[tuple[int, int], ...] | None = None
    """The layer and the head of each cross-attention that times words."""
    language: str | None = None
    """The code that a fine-tune is fixed to. Without one, the language is detected."""
    translate: bool = False


@dataclass(frozen=True)
class Config:
    width: int
    vocabulary: int
    encoder: Stack
    decoder: Stack
    features: LogMel
    activation: str = "gelu"
    """Of the feed-forwards, by transformers' name for it."""
    tied: bool = True
    """The output layer is the token embedding."""
    ids: SpecialIds | None = None
    """As the layout's own runtime works them out. None if it can't."""
    tokenizer: Tokenizer | None = field(default=None, metadata=_HIDDEN)
    """None if the files hold none."""
    generation: Generation = Generation()
    carried: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False, metadata=_HIDDEN)
    """What only the source's layout has a use for, to be written back to it."""
    tokenizer_by_size: bool = field(default=False, metadata=_HIDDEN)
    """Its runtime takes one of OpenAI's tokenizers whatever the vocabulary's size, so that one is the model's."""
    obstacles: tuple[tuple[str, ...], ...] = field(default=(), metadata=_HIDDEN)
    """Why it can't be written for another layout than its own: each is a cause, and what to do about it."""

    @property
    def hears_speech(self) -> bool:
        """Whether its features fit its encoder, and its special tokens its decoder."""
        if self.ids is None or self.features.frames != 2 * self.encoder.positions:
            return False
        ids = [self.ids.end, *self.ids.opening(Prompt(next(iter(self.ids.languages), None)))]
        return max(*ids, *self.ids.languages.values()) < self.vocabulary and len(ids) < self.decoder.positions

    @property
    def heads_fit(self) -> bool:
        """A distilled model may still name its teacher's alignment heads."""
        heads = self.generation.alignment_heads or ()
        return all(0 <= layer < self.decoder.layers and 0 <= head < self.decoder.heads for layer, head in heads)

    def shapes(self) -> dict[str, Shape]:
        """By canonical name, in the order in which they are used."""
        width = self.width
        shapes: dict[str, Shape] = {
            "encoder.conv1.weight": (width, self.features.mels, 3),
            "encoder.conv1.bias": (width,),
            "encoder.conv2.weight": (width, width, 3),
            "encoder.conv2.bias": (width,),
            ENCODER_POSITIONS: (self.encoder.positions, width),
        }
        shapes |= self._stack("encoder", self.encoder, ("self_attn",))
        shapes |= {EMBEDDING: (self.vocabulary, width), DECODER_POSITIONS: (self.decoder.positions, width)}
        shapes |= self._stack("decoder", self.decoder, ("self_attn", "encoder_attn"))
        return shapes if self.tied else shapes | {OUTPUT_LAYER: (self.vocabulary, width)}

    def _stack(self, side: str, stack: Stack, attentions: tuple[str, ...]) -> dict[str, Shape]:
        width = self.width
        weights: dict[str, Shape] = {}
        for layer in (f"{side}.layers.{number}" for number in range(stack.layers)):
            for attention in attentions:
                weights[f"{layer}.{attention}_layer_norm"] = (width,)
                weights |= {f"{layer}.{attention}.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
            weights[f"{layer}.final_layer_norm"] = (width,)
            weights[f"{layer}.fc1"] = (stack.hidden, width)
            weights[f"{layer}.fc2"] = (width, stack.hidden)
        weights[f"{side}.layer_norm"] = (width,)
        shapes = {}
        for path, shape in weights.items():
            shapes[f"{path}.weight"] = shape
            if not path.endswith("k_proj"):  # a bias on the keys would move all scores of a row alike
                shapes[f"{path}.bias"] = shape[:1]
        return shapes
