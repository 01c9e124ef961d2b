"""Every library and runtime that Whisper is read from."""

from portamento.families.whisper.layout import Layout
from portamento.families.whisper.transformers.layout import TransformersLayout

_LAYOUTS: list[Layout] = [
    TransformersLayout(),
]

LAYOUTS = {layout.name: layout for layout in _LAYOUTS}
