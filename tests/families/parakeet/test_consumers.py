"""The real transformers, onnx-asr, sherpa-onnx and parakeet-mlx load our files."""

from dataclasses import replace

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from parakeet_models import HEADS, SENTENCES, Answers, Archive, random_archive, trained_tokenizer
from support import cli, close

import portamento
from portamento.model import LoadOptions
from portamento.sources.artifacts import open_artifact
from portamento.speech.listen import greedy_transcript


def squeezed(texts):
    return [" ".join(text.split()) for text in texts]


@pytest.mark.parametrize(("name", "head"), HEADS)
def test_transformers_generates_a_padded_batch(nemo, ported, name, head):
    folder, answers = ported(name, "transformers", head), Answers.of(nemo(name).parent)
    kind = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    model, report = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    processor = transformers.AutoProcessor.from_pretrained(folder)
    result = model.generate(**processor(answers.clips, sampling_rate=16_000))
    texts = processor.batch_decode(getattr(result, "sequences", result), skip_special_tokens=True)
    assert squeezed(texts) == answers.texts[head]["texts"]


@pytest.mark.parametrize(("name", "head"), HEADS)
def test_onnx_asr(nemo, ported, name, head):
    import onnx_asr

    kind = "ctc" if head == "ctc" else name.removeprefix("hybrid_")
    model, answers = (
        onnx_asr.load_model(f"nemo-conformer-{kind}", ported(name, "onnx", head)),
        Answers.of(nemo(name).parent),
    )
    assert squeezed(model.recognize(answers.clips)) == answers.texts[head]["texts"]


@pytest.mark.parametrize(("name", "head"), HEADS)
def test_sherpa_onnx_writes_what_the_verdict_foretells(nemo, ported, name, head):
    from sherpa_onnx import OfflineRecognizer

    folder = ported(name, "sherpa-onnx", head)
    model = open_artifact(folder, LoadOptions()).load()
    files = {path.stem: str(path) for path in folder.glob("*.onnx")} | {"tokens": str(folder / "tokens.txt")}
    files["feature_dim"] = int(model.front_end.fbank["mels"])
    if head == "ctc":
        recognizer = OfflineRecognizer.from_nemo_ctc(**files)
    else:
        recognizer = OfflineRecognizer.from_transducer(**files, model_type="nemo_transducer")
    model = replace(model, transducer=model.transducer and model.transducer.as_its_runtime_decodes())
    for clip in Answers.of(nemo(name).parent).clips:
        clip = clip[: len(clip) // 1280 * 1280]  # whole frames, so that sherpa-onnx drops none
        stream = recognizer.create_stream()
        stream.accept_waveform(16_000, clip)
        recognizer.decode_stream(stream)
        features = model.own_features.compute(clip)
        foretold = greedy_transcript(model, {"feats": features[None], "feats_lengths": np.array([len(features)])})
        assert stream.result.text.replace(" ", "") == foretold.replace(" ", "") != ""


@pytest.mark.parametrize(("name", "head"), HEADS)
def test_parakeet_mlx(nemo, ported, name, head):
    import mlx.core as mx
    import parakeet_mlx
    from parakeet_mlx.audio import get_logmel

    folder, answers = ported(name, "mlx", head), Answers.of(nemo(name).parent)
    model = parakeet_mlx.from_pretrained(str(folder), dtype=mx.float32)
    texts = [model.generate(mx.array(answers.features(item)))[0].text for item in range(2)]
    assert squeezed(texts) == answers.texts[head]["texts"]
    # At other lengths than whole hops, parakeet-mlx may read past the clip's end, where any NaN spoils it all.
    clip = answers.clips[0][: len(answers.clips[0]) // 160 * 160]
    rebuilt = open_artifact(folder, LoadOptions()).load().own_features.compute(clip)
    close(rebuilt, np.array(get_logmel(mx.array(clip), model.preprocessor_config))[0], 1e-3)


@pytest.mark.parametrize(
    "options",
    [{}, {"algorithm": "unigram"}, {"size": 300, "byte_fallback": True, "user_defined_symbols": ["<laugh>"]}],
    ids=["bpe", "unigram", "bytes"],
)
def test_a_tokenizer_cuts_texts_alike_in_transformers_and_back(tmp_path, options):
    data = trained_tokenizer(**options)
    source = random_archive(tokenizer=data).save(tmp_path / "a.nemo")
    portamento.convert(source, tmp_path / "hf", "transformers", verify=False)
    portamento.convert(tmp_path / "hf", tmp_path / "same.nemo", "nemo", verify=False)
    assert data in Archive.of(tmp_path / "same.nemo").files.values()
    (tmp_path / "hf/tokenizer.model").unlink()
    portamento.convert(tmp_path / "hf", tmp_path / "made.nemo", "nemo", verify=False)
    (made,) = (one for name, one in Archive.of(tmp_path / "made.nemo").files.items() if name.endswith(".model"))
    original, back = (sentencepiece.SentencePieceProcessor(model_proto=one) for one in (data, made))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    vocabulary = open_artifact(source, LoadOptions()).load().vocabulary
    for text in (*SENTENCES, "  the  ﬁne note ", *(["the é dog"] if options.get("byte_fallback") else [])):
        ids = original.encode(text)
        assert tokenizer.encode(text) == back.encode(text) == ids
        assert vocabulary.text(ids) == tokenizer.decode(ids, group_tokens=False) == original.decode(ids)


def test_a_model_that_transformers_made_comes_back_with_the_same_bits(ported, tmp_path):
    model = transformers.ParakeetForTDT.from_pretrained(ported("tdt", "transformers"))
    with torch.no_grad():
        model.joint.head.weight.mul_(1.1)
    model.save_pretrained(tmp_path / "tuned")
    transformers.AutoProcessor.from_pretrained(ported("tdt", "transformers")).save_pretrained(tmp_path / "tuned")
    assert portamento.convert(tmp_path / "tuned", tmp_path / "a.nemo", "nemo", require="task")
    assert portamento.convert(tmp_path / "a.nemo", tmp_path / "back", "transformers", require="task")
    cli("diff", tmp_path / "tuned", tmp_path / "back")
