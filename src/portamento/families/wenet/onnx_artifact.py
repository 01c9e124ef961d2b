"""Our export of a WeNet model, for its own runtime, sherpa-onnx or the BPU, as something to run and verify."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from portamento.backends.onnx.export import GraphFiles, damaged_record, open_export
from portamento.backends.onnx.graph_set import GraphSet
from portamento.backends.onnx.interface import another_interface, differences, interface_faults
from portamento.backends.onnx.wiring import Wiring
from portamento.families.wenet import consumers, parts
from portamento.families.wenet.bpu_account import BpuAudit, BpuWiring
from portamento.families.wenet.bpu_drive import BpuRunner
from portamento.families.wenet.bpu_int8 import check_in_int8
from portamento.families.wenet.config import Config
from portamento.families.wenet.onnx_account import WenetAudit
from portamento.families.wenet.onnx_drive import Graphs, RuntimeRunner, SherpaRunner
from portamento.families.wenet.onnx_interface import interfaces
from portamento.families.wenet.tokenizer import tokenizer_settings, units_in, vocabulary_of
from portamento.formats.text import read_text, split_lines
from portamento.model import (
    Account,
    Artifact,
    Canonical,
    Case,
    Divergence,
    Expected,
    FrontEnd,
    LoadedModel,
    LoadOptions,
    Outcome,
    Setting,
    Streaming,
    Task,
    Vocabulary,
)
from portamento.speech.token_tables import RUNTIME_ROW
from portamento.tasks import CTC
from portamento.tensors import Checkpoint

FAMILY = "wenet"
UNITS = {"onnx": "units.txt", "sherpa-onnx": "tokens.txt", "bpu": "units.txt"}

_RUNNERS: dict[str, type[Graphs]] = {"onnx": RuntimeRunner, "sherpa-onnx": SherpaRunner, "bpu": BpuRunner}
_RECORDED = {"lossy", "least_samples", "hop_samples", "units", "blank", "sos", "eos", "reverse_weight", "positions"}


class WenetExport(GraphSet):
    def __init__(self, export: GraphFiles, load_options: LoadOptions) -> None:
        super().__init__(export)
        self._record = record = export.record
        self._load_options = load_options
        self._has_decoder = "decoder.onnx" in export.files
        try:
            self._runner_class = _RUNNERS[record["target"]]
            self._front_end = FrontEnd(**record["front_end"])
            streaming = Streaming(**record["streaming"])
            fixed = (streaming.fixed[0], streaming.fixed[1]) if streaming.fixed else None
        except (KeyError, TypeError, IndexError) as error:
            raise damaged_record(export.first) from error
        if not record.keys() >= _RECORDED:
            raise damaged_record(export.first)
        # sherpa-onnx's graph for whole utterances is the only one that takes a batch.
        self._streaming = replace(streaming, fixed=fixed, only=list(export.files) != ["model.onnx"])

    def wiring(self, file: str) -> Wiring:
        if self._record["target"] == "bpu" and file not in self._wirings:
            self._wirings[file] = BpuWiring(self.export.files[file])
        return super().wiring(file)

    def _vocabulary(self) -> Vocabulary | None:
        record, options = self._record, self._load_options
        beside = self.export.folder / UNITS[record["target"]]
        path = beside if beside.is_file() and (options.gaps_only or not options.vocab) else options.vocab
        if path is None:
            return None
        return vocabulary_of(units_in(path, record["units"]), record["blank"], str(record.get("connect_symbol", "")))

    def defects(self) -> Sequence[Divergence]:
        """We read a table of units however it was saved, and the runtimes only cut its lines at white space."""
        table = self.export.folder / UNITS[self._record["target"]]
        lines = split_lines(read_text(table)) if table.is_file() else []
        for number, line in enumerate(lines, 1):
            row = line.strip(" \t")
            if row and not RUNTIME_ROW.fullmatch(row):
                evidence = (
                    f"Its runtime needs a unit, a space and an id on every line, and line {number} is {line[:60]!r}."
                )
                return [
                    Divergence(table.name, "another interface", "Copy the file that the export wrote.", (evidence,))
                ]
        return []

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        record = self._record
        runner = self._runner_class(self.runners(device, threads), record)
        own_parts = {}
        if self._has_decoder:
            sizes = record["units"], self._streaming.width
            own_parts[parts.DECODER] = parts.decoder_part(runner, *sizes, record["reverse_weight"], separate=True)
        if "model.onnx" in self.export.files and self._streaming.only:
            own_parts[parts.WHOLE] = parts.whole_part(runner, separate=True)
        return LoadedModel(
            runner,
            CTC,
            self._front_end,
            record["least_samples"],
            self._vocabulary(),
            consumers.stream_assumptions(record),
            hop_samples=record["hop_samples"],
            streaming=self._streaming,
            rescoring=(record["eos"], record["reverse_weight"]) if self._has_decoder else None,
            parts=own_parts,
        )

    def check_own_runtime(self, cases: Sequence[Case], task: Task, budget: float | None) -> Outcome:
        """No runtime is at hand, so this says how each departs from what was run, and simulates the BPU's int8."""
        outcome = Outcome()
        if self._record["target"] == "bpu" and not self.rounding():
            inputs = {file: self.wiring(file).inputs for file in self.export.files}
            runner = BpuRunner(self.runners(None, 0), self._record)
            outcome = check_in_int8(runner, self.export.folder, inputs, cases, task)
        notes = (*consumers.stream_notes(self._record), *consumers.outdated_notes(self._record))
        return replace(outcome, notes=(*notes, *outcome.notes))

    def settings(self) -> Mapping[str, Setting]:
        record = self._record
        kind, connect_symbol = str(record.get("tokenizer", "char")), record.get("connect_symbol", "")
        settings = tokenizer_settings(kind, connect_symbol, stated=bool(record.get("tokenizer_stated")))
        if not self._has_decoder:
            return settings
        return settings | parts.decoding_settings(self._symbol("sos"), self._symbol("eos"), record["reverse_weight"])

    def _symbol(self, name: str) -> Any:
        """As WeNet's runtime reads it: from the encoder's metadata."""
        stated = str(self.export.first.settings.get(f"{name}_symbol", self._record[name]))
        return int(stated) if stated.isdecimal() else stated

    def account(self, source: Canonical) -> Account | None:
        if source.family != FAMILY or not self.as_exported:
            return None
        config: Config = source.config
        wanted = interfaces(config, self._record)
        expected: list[Expected] = []
        faults: list[Divergence] = []
        left_out = _left_out(source, decodes=self._record["target"] == "onnx")
        reader_class = BpuAudit if self._record["target"] == "bpu" else WenetAudit
        for file in self.export.files:
            reader = reader_class(self.audit(file, source.tensors), config)
            reader.file(file)
            expected += reader.audit.expected
            left_out += reader.audit.left_out
            faults += reader.audit.faults
            if file in wanted:
                faults += interface_faults(file, reader.wiring, wanted[file])
        found = asdict(self._streaming) | self._record | {"files": list(self.export.files)}
        evidence = differences("The export's record", found, _as_recorded(config) | {"files": list(wanted)})
        faults += another_interface(self.export.first.path.name, evidence)
        return Account(expected, left_out, faults)


def _as_recorded(config: Config) -> dict[str, Any]:
    """What a stream is driven by."""
    return {
        "stride": config.stride,
        "right_context": config.right_context,
        "layers": config.encoder.layers,
        "heads": config.encoder.heads,
        "width": config.width,
        "history": config.history,
        "positions": config.positions,
    }


def _left_out(source: Canonical, decodes: bool) -> list[str]:
    """WeNet keeps a last norm even in a stack that norms after each sublayer, and never uses it there."""
    config: Config = source.config
    unused = [] if config.encoder.norm_first else ["encoder.after_norm."]
    if not decodes:
        unused.append("decoder.")
    elif config.decoder and not config.decoder.norm_first:
        unused += [f"{root}.after_norm." for root in config.decoders()]
    return [name for name in source.tensors if name.startswith(tuple(unused))]


def open_graph(checkpoint: Checkpoint, load_options: LoadOptions) -> Artifact | None:
    export = open_export(checkpoint, FAMILY)
    return WenetExport(export, load_options) if export else None
