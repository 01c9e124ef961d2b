"""A recognised model: its weights under the file's own names, and everything needed to run them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from portamento.model.vocabulary import Vocabulary
from portamento.tensors import Checkpoint


@dataclass(frozen=True)
class Assumption:
    """A setting that the files don't record."""

    key: str
    value: Any
    reason: str
    override: str
    status: Literal["untested", "unconfirmed", "confirmed"] = "untested"
    """`untested`: nothing could contradict it, as when both sides share it. `unconfirmed`: speech was asked
    and gave no answer. `confirmed`: by speech, or by a model that records the setting."""


Use = Literal["read", "surrounding", "inert", "unknown"]
"""`read`: the Model has it, and so has every port. `surrounding`: it changes what a user gets, but only its own
library has a place for it. `inert`: it changes no result at inference."""


@dataclass(frozen=True)
class Stated:
    """A setting that the source's files record."""

    file: str
    key: str
    value: Any
    use: Use


@dataclass(frozen=True)
class FrontEnd:
    """What happens to audio before the network sees it."""

    sample_rate: int = 16_000
    normalize: bool = False
    """Each clip is brought to zero mean and unit variance."""
    normalize_eps: float = 1e-7
    fbank: Mapping[str, float] | None = None
    """For a network that takes features. Kaldi's have num_mel_bins, frame_length and frame_shift (ms), and NeMo's
    the fields of `NemoMel`."""


@dataclass(frozen=True)
class LoadOptions:
    """What the user said about a source: --take, --config, --vocab and --set."""

    take: str | None = None
    config: Path | None = None
    vocab: Path | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    gaps_only: bool = False
    """Use these only where the files are silent. A port is judged by its own files, not by what we are told."""

    def for_port(self) -> "LoadOptions":
        return replace(self, gaps_only=True)


@dataclass(frozen=True)
class Model:
    family: str
    layout: str
    """The library whose names the checkpoint has."""
    checkpoint: Checkpoint
    config: Any
    """The family's own config class."""
    front_end: FrontEnd | None
    """None for a model that isn't known to take audio."""
    vocabulary: Vocabulary | None = None
    assumptions: tuple[Assumption, ...] = ()
    notes: tuple[str, ...] = ()
    as_saved: bool = True
    """Whether the library, given the checkpoint's folder, would load exactly this model."""
    edited: bool = False
    """Some tensors have other values than the file's, so the library must be handed them."""
    folded: Mapping[str, str] = field(default_factory=dict)
    """The tensors that a setting was worked into, and which setting. A port must get these, not the file's."""
    files: tuple[Path, ...] = ()
    """What its settings and labels were read from, besides the checkpoint."""
    named_files: tuple[Path, ...] = ()
    """Those that its config points to, which we may have no need to read."""
    enclosed_files: tuple[str, ...] = ()
    """Those inside the checkpoint's archive that its labels were read from."""
    stated: tuple[Stated, ...] = ()

    @property
    def audio(self) -> FrontEnd:
        """The front end, for code that has already made sure of one."""
        assert self.front_end is not None
        return self.front_end

    def assumes(self, key: str) -> bool:
        return any(assumption.key == key for assumption in self.assumptions)
