"""fairseq's `.tsv` of a root folder and then files with their lengths, and its `.wrd` or `.ltr` of transcripts."""

import re
from pathlib import Path, PureWindowsPath

from portamento.errors import PortamentoError
from portamento.formats.text import read_listing, split_lines
from portamento.speech.corpora.utterance import Time, Times, Utterance, locate_audio

LABELS = (".wrd", ".ltr")
_ROW = re.compile(r"([^\t]+)\t *(\d+)")


def is_fairseq(lines: list[tuple[int, str]]) -> bool:
    return len(lines) > 1 and "\t" not in lines[0][1] and bool(_ROW.fullmatch(lines[1][1]))


def _transcripts(path: Path, count: int) -> tuple[Path, list[str]]:
    labels = next(filter(Path.is_file, map(path.with_suffix, LABELS)), None)
    if labels is None:
        raise PortamentoError(
            f"{path} has lengths and no transcripts, and there is no {path.stem}.wrd beside it",
            "Put fairseq's .wrd or .ltr file there, with a line for each recording.",
        )
    # Only their order ties the lines to the files, so an empty one counts, and so does one that starts with `#`.
    texts = split_lines(read_listing(labels))
    if texts[-1] == "":
        texts.pop()
    while len(texts) > count and not texts[-1].strip():
        texts.pop()
    if len(texts) != count:
        raise PortamentoError(
            f"{labels} has {len(texts):,} lines, and {path.name} lists {count:,} recordings",
            "Give each recording one line, in the same order.",
        )
    if labels.suffix == ".ltr":
        texts = ["".join(text.split()).replace("|", " ") for text in texts]
    return labels, texts


def read_fairseq(path: Path, lines: list[tuple[int, str]]) -> list[Utterance]:
    root = lines[0][1]
    labels, texts = _transcripts(path, len(lines) - 1)
    is_moved = not (Path(root).is_dir() or (path.parent / root).is_dir())
    utterances = []
    for (number, line), text in zip(lines[1:], texts, strict=True):
        if not (row := _ROW.fullmatch(line)):
            raise PortamentoError(f"{path}, line {number}, is not a file and its length", "Put one tab between them.")
        name = row[1].strip()
        audio = locate_audio(path, name if is_moved and (path.parent / name).is_file() else str(Path(root, name)))
        times = Times(durations=(Time(int(row[2]), "samples"),) if int(row[2]) else ())
        utterances.append(Utterance(PureWindowsPath(name).stem, audio, text, times, (path, labels)))
    return utterances
