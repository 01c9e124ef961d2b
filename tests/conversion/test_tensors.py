"""Weights that were missed, misnamed, rounded or hollow."""

import numpy as np
import pytest
import tiny
import torch
from support import all_bits, cli, refusal
from torch import nn

import portamento


def converted(tmp_path, state, **arguments):
    torch.save(state, tmp_path / "in.pt")
    result = portamento.convert(tmp_path / "in.pt", tmp_path / "out.pt", "torch", force=True, **arguments)
    return torch.load(result.output)


def refused(tmp_path, state, target="npz"):
    torch.save(state, tmp_path / "in.pt")
    return refusal("convert", tmp_path / "in.pt", tmp_path / "out", "--to", target)


def program(path, value):
    """`value` fills weights that only a loop, a branch inside it, or a second function reads."""
    import coremltools as ct
    from coremltools.converters.mil import Builder as mb

    def filled(name):
        return mb.const(val=np.full((8, 8), value[name], "f4"), name=name)

    @mb.program(input_specs=[mb.TensorSpec((1, 8))], opset_version=ct.target.iOS16)
    def network(x):
        outer = filled("outer")

        def body(step, hidden):
            hidden = mb.cond(
                pred=mb.less(x=step, y=1),
                _true_fn=lambda: mb.matmul(x=hidden, y=filled("inner")),
                _false_fn=lambda: mb.matmul(x=hidden, y=outer),
            )
            return mb.add(x=step, y=1), hidden

        return mb.while_loop(_cond=lambda step, _: mb.less(x=step, y=3), _body=body, loop_vars=(mb.const(val=0), x))[1]

    settings = {"compute_precision": ct.precision.FLOAT32, "pass_pipeline": ct.PassPipeline.EMPTY}
    model = ct.convert(network, minimum_deployment_target=ct.target.iOS16, skip_model_load=True, **settings)
    model.license = "MIT"
    model.save(str(path))
    file = path / "Data/com.apple.CoreML/model.mlmodel"
    spec = ct.proto.Model_pb2.Model.FromString(file.read_bytes())
    spec.mlProgram.functions["second"].CopyFrom(spec.mlProgram.functions["main"])
    file.write_bytes(spec.SerializeToString())
    return path


def test_core_ml_weights_in_loops_branches_and_other_functions(tmp_path):
    first = program(tmp_path / "a.mlpackage", {"outer": 1, "inner": 2})
    result = portamento.convert(first, tmp_path / "a.safetensors", "safetensors")
    found = portamento.open(result.output)
    wanted = {"outer": 1, "inner": 2, "second/outer": 1, "second/inner": 2}
    assert all_bits(found) == all_bits({name: np.full((8, 8), value, "f4") for name, value in wanted.items()})
    assert found.settings["license"] == "MIT"
    assert "inner" in cli("diff", first, program(tmp_path / "b.mlpackage", {"outer": 1, "inner": 3}), status=1).stdout


def shadowed():
    """A network, and what it is once an EMA of its trained parameters has been copied in."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5)))
    network[0].requires_grad_(False)
    shadows = {name: value.detach() + 1 for name, value in network.named_parameters() if value.requires_grad}
    return network.state_dict(), shadows


@pytest.mark.parametrize("take", ["ema", "model_ema"])
def test_litemas_weights_get_their_names_and_the_models_buffers(tmp_path, take):
    plain, shadows = shadowed()
    state = {f"{owner}.{name}": value for owner in ("model", "teacher") for name, value in plain.items()}
    state |= {f"model_ema.{name.replace('.', '')}": value for name, value in shadows.items()}
    state |= {"model_ema.decay": torch.tensor(0.9), "betas": torch.ones(7)}
    assert all_bits(converted(tmp_path, {"state_dict": state}, take=take)) == all_bits(plain | shadows)


def test_a_list_of_shadows_is_named_only_where_its_order_decides(tmp_path):
    plain, shadows = shadowed()
    del plain["0.bias"]  # frozen, and of a shadow's shape
    state = {"model": plain, "ema": {"decay": 0.9, "shadow_params": list(shadows.values())}}
    assert all_bits(converted(tmp_path, state, take="ema")) == all_bits(plain | shadows)
    state["model"] = shadowed()[0]
    assert list(converted(tmp_path, state, take="ema")) == list("012345")


def test_a_dotless_name_that_fits_two_weights_is_refused(tmp_path):
    state = {name: torch.ones(2) for name in ("model.a.bc.w", "model.ab.c.w", "model_ema.abcw")}
    with pytest.raises(portamento.PortamentoError, match=r"a\.bc\.w, model\.ab\.c\.w"):
        converted(tmp_path, state, take="ema")


def test_statistics_of_the_features_are_not_cast(tmp_path):
    kept = ["normalize.mean", "normalize.std", "tts.pitch_normalize.std", "norm.glob_mean", "mean", "scale", "spec_min"]
    cast = ["bn.running_mean", "bn._variance", "batch_stats.bn.mean", "norm.scale", "fc_mean.bias"]
    state = {name: torch.rand(80) for name in kept + cast} | {"prior_mean": torch.rand(4, 4)}
    found = converted(tmp_path, state, dtype="bfloat16")
    assert [name for name, values in found.items() if values.dtype == torch.float32] == kept


WHOLE = {"module": {"fc.weight": torch.ones(4, 3), "marker": torch.empty(0)}, "ds_version": "0.14.0"}
WHOLE |= {"param_shapes": [{"fc.weight": torch.Size([4, 3]), "marker": torch.Size([0])}], "mp_world_size": 1}
RANKS = [
    (WHOLE | {"module": {"fc.weight": torch.empty(0)}}, "DeepSpeed"),
    (WHOLE | {"mp_world_size": 2}, "DeepSpeed"),
    ({"optimizer_state_dict": {"fp32_flat_groups": [torch.ones(6)], "zero_stage": 3}}, "DeepSpeed"),
    ({"a.weight": torch.empty(0), "b.weight": torch.empty(0), "norm.weight": torch.ones(3)}, "DeepSpeed"),
    ({"encoder._fsdp_wrapped_module._flat_param": torch.ones(6)}, "FSDP"),
    ({"model": {"flat_param_0": torch.ones(6)}}, "FSDP"),
    ({"model": {"w": torch.ones(2)}, "args": {"tensor_model_parallel_size": 2}}, "Megatron"),
]


@pytest.mark.parametrize(("state", "name"), RANKS)
def test_one_rank_of_a_run_is_refused_by_name(tmp_path, state, name):
    assert name in refused(tmp_path, state)
    assert name in " ".join(portamento.open(tmp_path / "in.pt").notes)


def test_a_deepspeed_file_with_whole_weights_converts(tmp_path):
    assert all_bits(converted(tmp_path, WHOLE)) == all_bits(WHOLE["module"])


def test_a_lora_checkpoint_is_named_as_one(tmp_path):
    layer = "transformer_blocks.0.cross_attn.to_q"
    adapter = {f"{layer}.lora_A.weight": torch.ones(2, 4), f"{layer}.lora_B.weight": torch.ones(4, 2)}
    assert "an ACE-Step LoRA adapter" in refused(tmp_path, adapter, "ace-step")
    assert "ACE-Step LoRA" in " ".join(portamento.open(tmp_path / "in.pt").notes)
    assert all_bits(converted(tmp_path, adapter)) == all_bits(adapter)

    unmerged = {f"transformers.{name}": value for name, value in adapter.items()}
    unmerged[f"transformers.{layer}.base_layer.weight"] = torch.ones(4, 4)
    assert "an ACE-Step LoRA checkpoint" in refused(tmp_path, {"state_dict": unmerged}, "ace-step")

    other = {"encoder.layers.0.attention.q_proj.lora_A.default.weight": torch.ones(2, 4)}
    assert "is a LoRA" in refused(tmp_path, other, "transformers")
    assert "is a LoRA" in refused(tmp_path, tiny.transformers_model().state_dict() | other, "flax")
