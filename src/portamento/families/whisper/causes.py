"""The known ways in which a conversion of Whisper succeeds and is wrong. Each is told only if its layer is wrong."""

from collections.abc import Iterator
from dataclasses import asdict

from portamento.errors import some
from portamento.families.whisper.config import EMBEDDING, OUTPUT_LAYER, Config
from portamento.families.whisper.settings import added_words
from portamento.model import Canonical, Divergence


def known_causes(source: Canonical, port: Config, library: str, computes_positions: bool = False) -> list[Divergence]:
    """`library` is the port's runtime. It `computes_positions` if it reads no table of them for the encoder."""
    causes = list(_of_the_vocabulary(source.config, port, library))
    if port.tied and source.tensors[OUTPUT_LAYER] is not source.tensors[EMBEDDING]:
        evidence = f"The reference has an output layer of its own, and {library} will use the token embedding instead."
        fix = "Convert it for a runtime that can hold both: transformers, ctranslate2, onnx or sherpa-onnx."
        causes.append(Divergence("proj_out", "untied output layer dropped", fix, (evidence,)))
    if computes_positions:
        evidence = f"The reference's encoder positions were trained, and {library} will compute sinusoids instead."
        fix = "Convert it with Portamento, which stores the table where that runtime loads it."
        causes.append(Divergence("encoder.embed_positions", "trained positions dropped", fix, (evidence,)))
    return causes


def _of_the_vocabulary(reference: Config, port: Config, library: str) -> Iterator[Divergence]:
    if reference.ids is None or port.ids is None:
        return
    wanted, found = asdict(reference.ids), asdict(port.ids)
    moved = [name for name in wanted if name != "languages" and wanted[name] != found[name]]
    if moved:
        name = "transcribe" if "transcribe" in moved else moved[0]
        meaning = next((other for other, token in wanted.items() if token == found[name]), "another token")
        evidence = [f"For {name}, {library} will send token {found[name]}, which to this model is {meaning}."]
        if added := added_words(reference.tokenizer, reference.ids, reference.vocabulary):
            evidence.append(f"The model has added tokens ({some(added.values())}), which change its vocabulary's size.")
        if port.tokenizer is None:
            evidence.append("The port has no tokenizer of its own, so its runtime takes the ids from another.")
        evidence.append("English may still come out right, where other languages are translated or loop.")
        fix = "Convert it with its own tokenizer, for a runtime that reads the ids from that."
        yield Divergence("vocabulary", "shifted special tokens", fix, tuple(evidence))
    elif reference.tokenizer and port.tokenizer:
        pairs = enumerate(zip(reference.tokenizer.pieces, port.tokenizer.pieces, strict=False))
        wrong = [
            f"Token {n} is {one!r} in the reference and {other!r} in the port."
            for n, (one, other) in pairs
            if one != other
        ]
        if wrong:
            yield Divergence(
                "vocabulary", "another vocabulary", "Give the port the reference's tokenizer.", tuple(wrong[:3])
            )
