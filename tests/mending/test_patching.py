"""Tensors that are changed in place, as each format's own library then reads them."""

import zipfile

import numpy as np
import pytest
import torch
from flax import serialization
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from safetensors.torch import load_file, save_file
from support import all_bits

from portamento.formats.patching import can_patch, patch
from portamento.formats.reading import read_file


def save_msgpack(state, path):
    path.write_bytes(serialization.msgpack_serialize({name: values.numpy() for name, values in state.items()}))


LIBRARIES = {
    "msgpack": (save_msgpack, lambda path: serialization.msgpack_restore(path.read_bytes())),
    "torch": (torch.save, torch.load),
    "legacy": (lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False), torch.load),
    "safetensors": (lambda state, path: save_file({k: v.contiguous() for k, v in state.items()}, path), load_file),
    "npz": (lambda state, path: np.savez(path, **{k: v.contiguous() for k, v in state.items()}), np.load),
}
TENSORS = st.lists(st.tuples(array_shapes(min_dims=0), st.booleans(), st.booleans()), min_size=1, max_size=5)


@pytest.mark.parametrize("library", LIBRARIES)
@given(tensors=TENSORS, dtype=st.sampled_from([torch.float16, torch.float32, torch.float64]))
def test_only_the_named_tensors_change(tmp_path_factory, library, tensors, dtype):
    save, load = LIBRARIES[library]
    torch.manual_seed(0)
    state, new = {}, {}
    for number, (shape, is_view, changes) in enumerate(tensors):
        values = torch.randn(*shape, 3).to(dtype)
        state[f"é{number}"] = values.transpose(0, -1)[1:] if is_view else values[..., 0].clone()
        if changes:
            new[f"é{number}"] = torch.randn(state[f"é{number}"].shape).to(dtype)
    path = tmp_path_factory.mktemp("patched") / f"weights.{library}"
    save(state, path)
    patch(read_file(path), {name: values.numpy() for name, values in new.items()})
    assert all_bits(dict(load(path))) == all_bits(state | new)
    assert library not in ("torch", "npz") or zipfile.ZipFile(path).testzip() is None


def test_compressed_values_have_no_place_to_patch(tmp_path):
    np.savez_compressed(tmp_path / "weights.npz", weight=np.zeros(100))
    assert not can_patch(read_file(tmp_path / "weights.npz")["weight"])
