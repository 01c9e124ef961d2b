"""Flags that several commands share, so that they mean the same everywhere."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from portamento.errors import PortamentoError


def _flag(name: str, metavar: str, text: str, panel: str, **more: Any) -> Any:
    return Option(name, metavar=metavar, help=text, rich_help_panel=panel, show_default=False, **more)


_READ, _CHECK = "Reading a model", "Running and checking"

Source = Annotated[
    str,
    Argument(
        help="A file, a folder, a Hub id (org/name/folder@revision), or your class (FILE.py:NAME or MODULE:NAME).",
        show_default=False,
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object; messages go to stderr.")]
Force = Annotated[bool, Option("--force", help="Replace an older output. A folder's other files are kept.")]

Weights = Annotated[
    list[str] | None, _flag("--weights", "FILE", "A checkpoint to load into your class. Twice for two classes.", _READ)
]
Adapter = Annotated[
    list[str] | None, _flag("--adapter", "FOLDER", "A PEFT adapter (LoRA, DoRA) to merge into the first model.", _READ)
]
Take = Annotated[str | None, _flag("--take", "PREFIX", "Use the tensors under this prefix; or model, or ema.", _READ)]
Config = Annotated[Path | None, _flag("--config", "FILE", "The model's config, if it isn't beside it.", _READ)]
Vocab = Annotated[Path | None, _flag("--vocab", "FILE", "Its labels: vocab.json, a dictionary or a list.", _READ)]
Set = Annotated[list[str] | None, _flag("--set", "KEY=VALUE", "State what the files don't, such as heads=16.", _READ)]

Audio = Annotated[
    list[Path] | None, _flag("--audio", "FILE", "Speech to run on, in place of the bundled clip.", _CHECK)
]
Texts = Annotated[list[str] | None, _flag("--text", "TEXT", "What each --audio says.", _CHECK)]
Manifest = Annotated[Path | None, _flag("--manifest", "FILE", "Take the audio and texts from a list.", _CHECK)]
Inputs = Annotated[Path | None, _flag("--inputs", "FILE", "Arrays to feed as they are: safetensors or npz.", _CHECK)]
Gradients = Annotated[bool, Option("--gradients", help="Losses and gradients too.", rich_help_panel=_CHECK)]
Device = Annotated[str | None, _flag("--device", "REF[,PORT]", "cpu or cuda, for each side.", _CHECK)]
Vary = Annotated[
    list[str] | None,
    _flag("--vary", "KIND,...", "Of length, batch, level, state and repeat; or none. All by default.", _CHECK),
]
State = Annotated[
    list[str] | None, _flag("--state", "INPUT=OUTPUT", "Feed this output back into this input, chunk by chunk.", _CHECK)
]
Fix = Annotated[Path | None, _flag("--fix", "OUTPUT", "Write the port with its faults mended.", _CHECK)]
Require = Annotated[
    list[str] | None, _flag("--require", "LEVEL", "Fail unless weights, outputs or task was run and passed.", _CHECK)
]
Budget = Annotated[float | None, _flag("--budget", "FRACTION", "What a lossy port may cost.", _CHECK, min=0)]
Report = Annotated[Path | None, _flag("--report", "FILE.html", "Also write the verdict as one page.", _CHECK)]
Layers = Annotated[bool, Option("--layers", help="Print every layer, and all that was run.", rich_help_panel=_CHECK)]
Pairs = Annotated[Path | None, _flag("--pairs", "FILE", "Layers to compare: YAML of reference: port.", _CHECK)]
ChunkSize = Annotated[int | None, Option("--chunk-size", metavar="N", help="Stream, N output frames at a time.")]
LeftChunks = Annotated[int | None, Option("--left-chunks", metavar="N", help="Chunks of context; -1 for all.")]
Language = Annotated[
    str | None, Option("--language", metavar="CODE", help="What is spoken, such as zh, for a model that takes one.")
]
Search = Annotated[
    Literal["greedy", "beam", "rescore"], Option("--search", help="How to decode.", case_sensitive=False)
]


def key_values(pairs: list[str] | None, flag: str) -> dict[str, str]:
    for pair in pairs or ():
        if "=" not in pair:
            raise PortamentoError(f"{flag} {pair} has no value", f"Write it as {flag} KEY=VALUE")
    return {key.strip(): value.strip() for key, _, value in (pair.partition("=") for pair in pairs or ())}


def state_pairs(pairs: list[str] | None) -> dict[str, str]:
    state: dict[str, str] = {}
    for pair in pairs or ():
        fed, equals, output = (part.strip() for part in pair.partition("="))
        if not equals:
            raise PortamentoError(f"--state {pair} names no output", "Write it as --state INPUT=OUTPUT")
        if fed in state:
            raise PortamentoError(f"--state names the input {fed} twice", "Give each input one output.")
        state[fed] = output
    return state


def one_adapter(given: list[str] | None) -> str | None:
    """A flag that takes one value would keep the last, and leave the others out in silence."""
    if given and len(given) > 1:
        raise PortamentoError(
            f"--adapter was given {len(given)} times, and only one is merged, into the first model",
            "Merge each with `convert --to transformers`, into the base or into the last result.",
        )
    return given[0] if given else None


def reading(take: str | None, config: Path | None, vocab: Path | None, settings: list[str] | None) -> dict[str, Any]:
    return {"take": take, "config": config, "vocab": vocab, "settings": key_values(settings, "--set")}
