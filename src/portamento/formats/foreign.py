"""Sound model files of formats that we don't read, so that each is called what it is."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from portamento.errors import PortamentoError


@dataclass(frozen=True)
class Foreign:
    what: str
    advice: str
    start: bytes = b""
    """A pattern for the first bytes, where the format has any of its own."""
    names: tuple[str, ...] = ()
    """What such files are called, in lower case: for those with no `start`, and for those not yet downloaded."""

    def starts(self, head: bytes) -> bool:
        return bool(self.start and re.match(self.start, head, re.DOTALL))

    def is_called(self, name: str) -> bool:
        return any(fnmatchcase(name.lower(), pattern) for pattern in self.names)

    def refusal(self, subject: object) -> PortamentoError:
        return PortamentoError(f"{subject} is {self.what}: Portamento doesn't read that format", self.advice)


def _through_onnx(flags: str) -> str:
    return f"Convert it, and give the result: python -m tf2onnx.convert {flags} --output model.onnx"


_LENGTH = rb"[\x80-\xff]{0,4}[\x00-\x7f]"  # of a protobuf field
_ORIGINAL = "Give the checkpoint that it was converted from."
_FROM_KERAS = "Load it in Keras, then save its weights as npz, or export it: model.export('model.onnx', format='onnx')"

KERAS_ARCHIVE = Foreign("a Keras model (a zip archive of HDF5 weights)", _FROM_KERAS, names=("*.keras",))
OPENVINO = Foreign("an OpenVINO model", _ORIGINAL, rb"(<\?xml[^>]*>)?\s*<net\s", ("openvino_*.xml", "openvino_*.bin"))
NCNN = Foreign("an ncnn model", _ORIGINAL, rb"7767517\s", ("*.ncnn.param", "*.ncnn.bin"))
TENSORFLOW_CHECKPOINT = Foreign(
    "part of a TensorFlow checkpoint",
    "Read its variables with tf.train.load_checkpoint, and save them as npz.",
    names=("*.data-?????-of-?????", "variables.index", "*ckpt*.index", "*ckpt*.meta"),
)

FOREIGN = (
    Foreign(
        "a TensorFlow SavedModel",
        _through_onnx("--saved-model FOLDER"),
        # A version, then a graph's operators or tags. Core ML has an input's name there.
        rb"\x08\x01\x12" + _LENGTH + rb"\x0a" + _LENGTH + rb"[\x12\x22]|saved_model_schema_version",
        ("saved_model.pb", "saved_model.pbtxt"),
    ),
    Foreign(
        "a frozen TensorFlow graph",
        _through_onnx("--graphdef FILE --inputs NAMES --outputs NAMES"),
        rb"\x0a" + _LENGTH + rb"\x0a" + _LENGTH + rb"[\w./-]+\x12[\x02-\x30][A-Z]\w+[\x0a\x1a\x22\x2a]",
    ),
    TENSORFLOW_CHECKPOINT,
    Foreign("an HDF5 file, as Keras saves", _FROM_KERAS, rb"\x89HDF\r\n", ("*.h5", "*.hdf5")),
    KERAS_ARCHIVE,
    Foreign(
        "a TensorFlow.js model",
        _through_onnx("--tfjs model.json"),
        rb'\{.*("format":\s*"(graph|layers)-model"|"modelTopology":)',
    ),
    Foreign(
        "an ONNX Runtime model in the ORT format",
        "Give the .onnx file that it was made from.",
        rb".{4}ORTM",
        ("*.ort",),
    ),
    Foreign("a GGUF model, as llama.cpp and ggml use", _ORIGINAL, rb"GGUF", ("*.gguf",)),
    Foreign("whisper.cpp's voice activity detector, in ggml", _ORIGINAL, rb"lmgg.{4}silero", ("ggml-silero*.bin",)),
    Foreign("a ggml model other than Whisper", _ORIGINAL, rb"(lm|fm|tj|al|ns)gg", ("*ggmlv[123]*.bin",)),
    Foreign("an ExecuTorch program", _ORIGINAL, rb".{4}ET\d\d", ("*.pte",)),
    Foreign("a TensorRT engine", "Give the .onnx file that it was built from.", rb"[fp]trt", ("*.engine", "*.trt")),
    Foreign("an RKNN model", "Give the .onnx file that it was built from.", rb"RKNN", ("*.rknn",)),
    OPENVINO,
    NCNN,
    Foreign("an MNN model", _ORIGINAL, names=("*.mnn",)),
    Foreign(
        "a Paddle inference model",
        "Give the .pdparams file that it was exported from, or convert it with paddle2onnx.",
        names=("*.pdmodel", "*.pdiparams"),
    ),
    Foreign(
        "part of an Orbax checkpoint",
        "Restore it with Orbax, and save it with flax.serialization.msgpack_serialize.",
        names=("_checkpoint_metadata", "manifest.ocdbt"),
    ),
    Foreign(
        "a Kaldi model",
        "To see its weights as text, use Kaldi's nnet3-copy --binary=false.",
        rb"(\0B)?<(Nnet3?|TransitionModel)>",
        ("final.mdl",),
    ),
    Foreign("a MATLAB file", "Read it with scipy.io or h5py, and save its arrays as npz.", rb"MATLAB \d\.\d MAT-file"),
)


def called(name: str) -> Foreign | None:
    return next((kind for kind in FOREIGN if kind.is_called(name)), None)
