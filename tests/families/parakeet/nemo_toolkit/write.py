"""Write archives of every kind with Portamento, and what it makes of one clip. Run by `make nemo`."""

import sys
from pathlib import Path

import numpy as np
import soundfile
from parakeet_models import Answers, random_archive
from support import SHARED

import portamento
from portamento.model import LoadOptions
from portamento.sources.artifacts import open_artifact
from portamento.speech.features import network_inputs
from portamento.speech.listen import greedy_transcript

BOTH = ("transducer", "ctc")


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    older = {"subsampling": "striding", "subsampling_factor": 4, "conv_norm_type": "layer_norm", "use_bias": False}
    other_features = random_archive().set("preprocessor.highfreq", 7000).set("preprocessor.lowfreq", 100)
    archives = {
        "ctc": random_archive(),
        "rnnt": random_archive(("transducer",)),
        "tdt": random_archive(("transducer",), (0, 1, 2), xscaling=False),
        "older-hybrid": random_archive(BOTH, (0, 2, 3), **older),
        "other-features": other_features.set("preprocessor.window_size", 0.02).set("preprocessor.preemph", None),
    }
    samples = Answers.of(SHARED / "nemo/ctc").clips[0]
    soundfile.write(folder / "clip.wav", samples, 16_000, "FLOAT")
    for name, archive in archives.items():
        source, port = archive.save(folder / "source"), folder / f"{name}.nemo"
        if name in ("ctc", "rnnt", "tdt"):  # so that nothing of NeMo's config or tokenizer is left to copy
            source = portamento.convert(source, folder / f"{name}-transformers", "transformers", force=True).output
            (source / "tokenizer.model").unlink()
        assert portamento.convert(source, port, "nemo", force=True)
        model = open_artifact(port, LoadOptions()).load()
        inputs = network_inputs(model.front_end, [samples])
        answers = inputs | model.runner.run(inputs) | {"audio": samples, "text": greedy_transcript(model, inputs)}
        np.savez(port.with_suffix(".npz"), **answers)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
