"""What a Whisper model's graphs are written for. It decides where the settings are, and how the graphs are called."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import onnxruntime

from portamento.backends.onnx.wiring import Wiring
from portamento.families.whisper.onnx_check.session import Session
from portamento.families.whisper.runtime import WhisperRuntime
from portamento.families.whisper.standard import tokenizer_of
from portamento.model import Arrays, Divergence, Model, Setting
from portamento.model.decoder import Encoded
from portamento.tensors import Array


class GraphRuntime(WhisperRuntime):
    def __init__(self, model: Model, sessions: Sequence[Session]) -> None:
        """The encoder's session comes first."""
        super().__init__(model.config, model.config.ids, cache(partial(tokenizer_of, model)))
        self.description = f"onnxruntime {onnxruntime.__version__}"
        self.sessions = sessions


class Consumer(ABC):
    name: str
    model: Model
    """With the config as this consumer takes it from the files."""
    files: tuple[Path, ...] = ()
    """Those that it reads, apart from the graphs."""
    short_frames: int | None = None
    """If it hands the encoder less than a window: a number of frames that it may."""
    hides_errors = False
    """It only logs a graph's failure, so they are tried before it is given them."""
    unreadable: Sequence[Divergence] = ()
    """What it needs and doesn't find. With any of these there is no `model`."""

    @abstractmethod
    def settings(self) -> Mapping[str, Setting]: ...

    @abstractmethod
    def defects(self, wirings: Sequence[Wiring]) -> list[Divergence]:
        """Those that show with nothing run."""

    @abstractmethod
    def whole_text(self, tokens: Array, encoded: Sequence[Array], names: Collection[str]) -> Arrays:
        """The decoder's inputs, of these `names`, for (batch, tokens) with nothing cached."""

    @abstractmethod
    def runtime(self, sessions: Sequence[Session], threads: int) -> GraphRuntime: ...

    @abstractmethod
    def on_trial(self, runtime: GraphRuntime) -> tuple[Encoded, Sequence[Array]]:
        """Some audio to try the decoder on, cheaply: as the runtime keeps it, and as the encoder gives it."""
