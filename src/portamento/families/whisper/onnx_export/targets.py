"""`--to onnx` and `--to sherpa-onnx`. The builders are imported when they are asked for."""

from portamento.backends.onnx import require_onnx
from portamento.targets.target import Bundle, Job, Target


def _plan_onnx(job: Job) -> Bundle:
    require_onnx("--to onnx")
    from portamento.families.whisper.onnx_export.planning import plan_optimum

    return plan_optimum(job)


def _plan_sherpa(job: Job) -> Bundle:
    require_onnx("--to sherpa-onnx")
    from portamento.families.whisper.onnx_export.planning import plan_sherpa

    return plan_sherpa(job)


_IN_TRANSFORMERS_JS = (
    "env.allowRemoteModels = false; env.localModelPath = {parent}; "
    "await pipeline('automatic-speech-recognition', {name})  // transformers.js"
)

ONNX = Target("onnx", _plan_onnx, {"word_times": bool}, runtime=True, schemes=("int8",), usage=_IN_TRANSFORMERS_JS)
SHERPA_ONNX = Target("sherpa-onnx", _plan_sherpa, {"word_times": bool}, runtime=True, schemes=("int8",))
