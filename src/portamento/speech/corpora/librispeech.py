"""LibriSpeech's folders: each chapter has its audio, and a `.trans.txt` with a line for each file."""

from pathlib import Path

from portamento.errors import PortamentoError, some
from portamento.speech.corpora.kaldi import keyed_lines
from portamento.speech.corpora.utterance import AUDIO_FILE, Utterance

ENDING = ".trans.txt"


def is_chapter(name: str) -> bool:
    return name.removesuffix(".gz").endswith(ENDING)


def read_chapter(path: Path) -> list[Utterance]:
    # People convert the audio, and may keep the FLAC beside it.
    files = sorted(
        (file for file in path.absolute().parent.iterdir() if AUDIO_FILE.fullmatch(file.name)),
        key=lambda file: (file.suffix == ".flac", file),
    )
    audio, texts = {file.stem: file for file in files}, keyed_lines(path)
    chapter = path.name.removesuffix(".gz").removesuffix(ENDING) + "-"
    if unlisted := sorted(key for key in audio if key.startswith(chapter) and key not in texts):
        raise PortamentoError(f"{path} has no transcript for {some(unlisted)}", "Add the line, or remove the audio.")
    return [
        Utterance(key, audio.get(key, path.absolute().parent / f"{key}.flac"), text, listed_in=(path,))
        for key, (_, text) in texts.items()
    ]
