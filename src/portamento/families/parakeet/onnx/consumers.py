"""What onnx-asr and sherpa-onnx make of a folder. A port is judged by that, and not by our own record in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from portamento.backends.onnx.export import GraphFiles
from portamento.backends.onnx.wiring import Wiring
from portamento.errors import PortamentoError, some
from portamento.families.companions import optional_settings
from portamento.families.parakeet.nemo_config import MOST_SYMBOLS, Depth, Size
from portamento.families.parakeet.tokenizer import BLANK, vocabulary_of
from portamento.formats.text import read_text, split_lines
from portamento.model import Divergence, Vocabulary
from portamento.model.facts import typed
from portamento.model.transducer import OwnLimit, TransducerRules
from portamento.speech.nemo_mel import NemoMel
from portamento.speech.token_tables import RUNTIME_ROW

ONNX_ASR, SHERPA = "onnx", "sherpa-onnx"
FILES = {
    (ONNX_ASR, "ctc"): ("model.onnx",),
    (ONNX_ASR, "transducer"): ("encoder-model.onnx", "decoder_joint-model.onnx"),
    (SHERPA, "ctc"): ("model.onnx",),
    (SHERPA, "transducer"): ("encoder.onnx", "decoder.onnx", "joiner.onnx"),
}
TABLES = {ONNX_ASR: "vocab.txt", SHERPA: "tokens.txt"}

_SHERPA_TDT_SYMBOLS, _SHERPA_RNNT_SYMBOLS = 5, 10
_BOUND_BY_NAME = (
    *("encoder_outputs", "targets", "target_length", "input_states_1", "input_states_2"),
    *("outputs", "output_states_1", "output_states_2"),
)


@dataclass
class AsLoaded:
    features: NemoMel
    factor: int
    vocabulary: Vocabulary | None
    rules: TransducerRules | None
    own_limit: OwnLimit | None = None
    factor_is_stated: bool = True
    defects: list[Divergence] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _labels_in(path: Path) -> list[str]:
    rows = [RUNTIME_ROW.fullmatch(line.strip(" \t")) for line in split_lines(read_text(path)) if line.strip()]
    by_id = {int(row["id"]): row["token"] or " " for row in rows if row}
    if sorted(by_id) != list(range(len(rows))) or not rows:
        raise PortamentoError(
            f"{path} is not a table of labels", "It has a line for each: the piece, a space, and its id from 0."
        )
    return [by_id[index] for index in range(len(rows))]


def _vocabulary(table: Path | None) -> Vocabulary | None:
    if table is None:
        return None
    labels = _labels_in(table)
    return vocabulary_of(labels, labels.index(BLANK) if BLANK in labels else len(labels) - 1)


def _declared_length(declared: Mapping[str, Any], place: int, axis: int, file: str) -> int:
    shapes = [one.shape for one in declared.values()]
    length = shapes[place][axis] if len(shapes) > abs(place) and len(shapes[place]) > 2 else None
    if not length:
        raise PortamentoError(f"{file} doesn't declare the shapes that NeMo's graphs do", "Export it again.")
    return int(length)


def _defect(file: str, evidence: str) -> Divergence:
    return Divergence(file, "another interface", "Export it again, and copy the whole folder.", (evidence,))


def _lines_that_stop_onnx_asr(table: Path) -> list[Divergence]:
    lines = split_lines(read_text(table))
    if not lines[-1]:
        lines.pop()
    for number, line in enumerate(lines, 1):
        if line.count(" ") != 1:
            evidence = f"onnx-asr needs a piece, one space and an id on every line, and line {number} is {line[:60]!r}."
            return [_defect(table.name, evidence)]
    return []


def _rules(
    wirings: Mapping[str, Wiring], vocabulary: Vocabulary | None, is_tdt: bool | None, most_symbols: int
) -> TransducerRules:
    """`is_tdt` is None if the consumer is told that by its caller."""
    (_, predictor), (joint_file, joint) = list(wirings.items())[1], list(wirings.items())[-1]
    if vocabulary is None:
        raise PortamentoError(
            "a transducer can't be run without its table of labels, which says where the durations start",
            f"Copy its {' or '.join(TABLES.values())} beside it, or give that with --vocab FILE.",
        )
    labels, logits = len(vocabulary.tokens), _declared_length(joint.outputs, 0, -1, joint_file)
    layers, width = (_declared_length(predictor.inputs, -1, axis, "the decoder") for axis in (0, 2))
    durations = () if is_tdt is False else tuple(range(logits - labels))
    return TransducerRules(labels, vocabulary.blank, (layers, width), durations, most_symbols)


def _in_onnx_asr(export: GraphFiles, wirings: Mapping[str, Wiring], vocabulary: Vocabulary | None) -> AsLoaded:
    path = export.folder / "config.json"
    config = optional_settings(path)
    is_missing = not config
    if is_missing:  # the graphs are still the model, for a caller who supplies these
        mels = _declared_length(next(iter(wirings.values())).inputs, 0, 1, export.first.path.name)
        config = {"features_size": mels, "subsampling_factor": export.record.get("subsampling_factor", 8)}
    mels = typed(config.get("features_size", 80), Depth, f"features_size in {path}")
    factor = typed(config.get("subsampling_factor", 8), Size, f"subsampling_factor in {path}")
    found = AsLoaded(NemoMel(mels), factor, vocabulary, None)
    found.factor_is_stated = not is_missing or bool(export.record)
    if is_missing and (mels, factor) != (80, 8):
        lack = f"onnx-asr needs a {path.name} with features_size {mels} and the subsampling_factor, and there is none."
        if export.record:
            found.defects.append(_defect(path.name, lack))
        else:
            found.notes.append(lack)
    kind = str(config.get("model_type") or "")
    if len(wirings) > 1:
        most_symbols = typed(config.get("max_tokens_per_step", MOST_SYMBOLS), Depth, f"max_tokens_per_step in {path}")
        found.rules = _rules(wirings, vocabulary, kind.endswith("tdt") if kind else None, most_symbols)
        file, joint = list(wirings.items())[-1]
        if unbound := [name for name in _BOUND_BY_NAME if name not in joint.inputs | joint.outputs]:
            found.defects.append(_defect(file, f"onnx-asr goes by names, and it lacks {some(unbound)}."))
    if kind and kind.endswith("ctc") != (len(wirings) == 1):
        found.defects.append(_defect(path.name, f"Its model_type is {kind}, which has other graphs than these."))
    return found


def _in_sherpa(export: GraphFiles, wirings: Mapping[str, Wiring], vocabulary: Vocabulary | None) -> AsLoaded:
    file, metadata = export.first.path.name, export.first.metadata
    mels = _declared_length(next(iter(wirings.values())).inputs, 0, 1, file)
    features = NemoMel(mels, normalised=metadata.get("normalize_type") == "per_feature")
    factor = typed(metadata.get("subsampling_factor", "8"), Size, f"subsampling_factor in {file}")
    found = AsLoaded(features, factor, vocabulary, None)
    wanted: dict[str, object] = {"subsampling_factor": factor}
    if len(wirings) == 1:
        wanted |= {"vocab_size": len(vocabulary.tokens)} if vocabulary else {}
        found.notes.append("sherpa-onnx rounds the number of frames down, and so often drops a clip's last one.")
    else:
        most_symbols = typed(export.record.get("max_symbols", MOST_SYMBOLS), Depth, f"max_symbols in {file}")
        found.rules = rules = _rules(wirings, vocabulary, "tdt" in metadata.get("url", ""), most_symbols)
        layers, width = rules.state_shape
        wanted |= {"vocab_size": rules.labels - 1, "pred_rnn_layers": layers, "pred_hidden": width}
        wanted |= {"feat_dim": mels} if "feat_dim" in metadata else {}
        found.own_limit = OwnLimit(SHERPA, _SHERPA_TDT_SYMBOLS if rules.durations else _SHERPA_RNNT_SYMBOLS)
        if "tdt" in metadata.get("url", "") and not rules.durations:
            found.defects.append(_defect(file, "Its url has the letters tdt, and its joint gives no durations."))
    wanted |= {"is_giga_am": 0} if "is_giga_am" in metadata else {}  # another model's features
    for key, value in wanted.items():
        if metadata.get(key) != str(value):
            found.defects.append(_defect(file, f"Its metadata has {key} {metadata.get(key)}, not {value}."))
    return found


def as_loaded(target: str, export: GraphFiles, wirings: Mapping[str, Wiring], table: Path | None) -> AsLoaded:
    vocabulary = _vocabulary(table)
    found = (_in_onnx_asr if target == ONNX_ASR else _in_sherpa)(export, wirings, vocabulary)
    if vocabulary is None:
        return found
    file, last = list(wirings.items())[-1]
    labels, logits = len(vocabulary.tokens), _declared_length(last.outputs, 0, -1, file)
    if labels > logits or (labels < logits and found.rules is None):
        raise PortamentoError(f"{table} has {labels} labels, and {file} gives {logits}", "Use the model's own table.")
    if target == ONNX_ASR and table == export.folder / TABLES[ONNX_ASR]:
        found.defects += _lines_that_stop_onnx_asr(table)
    if BLANK not in vocabulary.tokens and (target == ONNX_ASR or found.rules is None):
        found.defects.append(_defect(TABLES[target], f"The blank is known by the name {BLANK}, which it lacks."))
    return found
