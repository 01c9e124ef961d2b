"""Makes the files beside it. In `tests`, with litert-torch 0.10 installed: python -m litert.exported.make"""

import litert_torch
import torch
from ai_edge_quantizer import qtyping, quantizer, recipe
from small_net import EXPORTED, FEATURES, in_torch

litert_torch.convert(in_torch(), (torch.from_numpy(FEATURES),)).export(str(EXPORTED / "float.tflite"))
for name in ("half", "int8", "static"):
    rounding, ranges = quantizer.Quantizer(str(EXPORTED / "float.tflite")), None
    if name == "half":
        rounding.add_weight_only_config(".*", qtyping.TFLOperationName.ALL_SUPPORTED, 16, algorithm_key="float_casting")
    elif name == "int8":
        rounding.load_quantization_recipe(recipe.dynamic_wi8_afp32())
    else:
        rounding.load_quantization_recipe(recipe.static_wi8_ai8())
        ranges = rounding.calibrate({"serving_default": [{"args_0": FEATURES}]})
    (EXPORTED / f"{name}.tflite").write_bytes(rounding.quantize(ranges).quantized_model)
