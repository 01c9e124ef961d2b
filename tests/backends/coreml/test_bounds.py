"""What coremltools' own compressors write must hold its original within its bounds, and little else."""

import copy

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.optimize import coreml as optimize

from portamento.formats.coreml import cells
from portamento.formats.reading import open_checkpoint

SHAPE = (128, 160)  # 10,000 values a table, below which coremltools' k-means needs scikit-learn


def linear(**how):
    return optimize.linear_quantize_weights, optimize.OpLinearQuantizerConfig(**how)


def palette(mode, **how):
    return optimize.palettize_weights, optimize.OpPalettizerConfig(mode, **how)


def pruned():
    return optimize.prune_weights, optimize.OpMagnitudePrunerConfig(n_m_ratio=(2, 4), dim=1)


GROUPED = {"granularity": "per_grouped_channel", "group_size": 64}
BLOCKS = {"granularity": "per_block", "block_size": 32}
COMPRESSIONS = {
    "int8": ("int8", [linear()]),
    "int8, affine": ("int8", [linear(mode="linear")]),
    "uint8": ("uint8", [linear(dtype="uint8")]),
    "uint8, affine, whole": ("uint8", [linear(mode="linear", dtype="uint8", granularity="per_tensor")]),
    "int8 blocks": ("int8", [linear(**BLOCKS)]),
    "int4": ("int4", [linear(dtype="int4")]),
    "uint4 blocks, affine": ("uint4", [linear(mode="linear", dtype="uint4", **BLOCKS)]),
    "k-means 2": ("palettised", [palette("kmeans", nbits=2)]),
    "k-means 6": ("palettised", [palette("kmeans", nbits=6)]),
    "k-means 4, grouped": ("palettised", [palette("kmeans", nbits=4, **GROUPED)]),
    "k-means 4, scaled": ("palettised", [palette("kmeans", nbits=4, enable_per_channel_scale=True)]),
    "uniform 8": ("palettised", [palette("uniform", nbits=8)]),
    "uniform 3, grouped": ("palettised", [palette("uniform", nbits=3, **GROUPED)]),
    "pruned": ("sparse", [pruned()]),
    "pruned, int8": ("sparse", [pruned(), linear()]),
    "pruned, palette": ("sparse", [pruned(), palette("uniform", nbits=4)]),
    "palette, int8": ("palettised", [palette("uniform", nbits=4), linear(granularity="per_tensor")]),
}
BEFORE_IOS_18 = ("int8", "int8, affine", "k-means 6", "uniform 8", "pruned")
CASES = [(name, "iOS18", "FLOAT16") for name in COMPRESSIONS]
CASES += [(name, "iOS16", "FLOAT16") for name in BEFORE_IOS_18]
CASES += [(name, "iOS18", "FLOAT32") for name in COMPRESSIONS if "k-means" not in name]


def weight():
    random = np.random.default_rng(0)
    values = random.standard_normal(SHAPE) * random.uniform(0.02, 0.1, (SHAPE[0], 1))
    return values.astype(np.float32)


def compressed(path, values, steps, target="iOS18", precision="FLOAT16"):
    @mb.program(input_specs=[mb.TensorSpec((1, SHAPE[1]))], opset_version=ct.target[target])
    def program(x):
        return mb.linear(x=x, weight=values)

    how = {"minimum_deployment_target": ct.target[target], "compute_precision": ct.precision[precision]}
    model = ct.convert(program, skip_model_load=True, **how)
    for index, (compress, config) in enumerate(steps):
        joint = {"joint_compression": True} if index else {}
        model = compress(model, optimize.OptimizationConfig(copy.copy(config)), **joint)
    model.save(str(path / "a.mlpackage"))
    return next(tensor for tensor in open_checkpoint(path / "a.mlpackage").values() if tensor.shape == SHAPE)


def within(stored, values):
    low, high = stored.bounds()
    return (low <= values) & (values <= high)


@pytest.mark.parametrize(("name", "target", "precision"), CASES)
def test_bounds_hold_the_original_and_not_another_weight(tmp_path, name, target, precision):
    scheme, steps = COMPRESSIONS[name]
    values = weight()
    stored = compressed(tmp_path, values, steps, target, precision)
    assert stored.scheme == scheme
    assert within(stored, values).all() and within(stored, stored.read()).all()
    assert within(stored, values[::-1]).mean() < 0.75
    # A cell is four times as wide as the median error in it, before any slack.
    low, high = stored.bounds()
    closed = np.isfinite(high - low)
    errors = np.maximum(np.abs(values - stored.read()), np.spacing(np.abs(values)))
    assert np.median((high - low)[closed]) < 12 * np.median(errors[closed])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # coremltools divides by the scale of zero
def test_a_channel_of_zeros_stands_for_nothing_else(tmp_path):
    values = weight()
    values[3], values[4] = 0, values[4] * 1e-5
    stored = compressed(tmp_path, values, [linear()])
    assert within(stored, values).all()
    assert within(stored, weight())[3:5].mean() < 0.05


def test_a_grid_is_open_at_its_ends_alone(tmp_path):
    values = weight()
    stored = compressed(tmp_path, values, [linear(dtype="int4")])
    codes = np.rint(7 * stored.read() / np.abs(stored.read()).max(axis=1, keepdims=True))
    low, high = stored.bounds()
    assert np.array_equal(np.isinf(low), codes == -7) and np.array_equal(np.isinf(high), codes == 7)


def test_a_palette_taken_up_by_outliers_still_holds_its_original(tmp_path):
    values = weight()
    values[0, :3] = 40, -90, 200
    stored = compressed(tmp_path, values, [palette("kmeans", nbits=2)])
    assert len(np.unique(stored.read()[1:])) == 1 and within(stored, values).all()


@pytest.mark.parametrize(("entries", "components"), [(4, 2), (16, 2), (256, 2), (16, 4), (256, 4), (64, 8)])
def test_a_palette_of_vectors_holds_all_that_is_nearest_to_an_entry(entries, components):
    points = np.random.default_rng(0).standard_normal((20_000, components), np.float32)
    table = points[:entries]
    for _ in range(5):
        nearest = (np.square(table).sum(axis=1) - 2 * points @ table.T).argmin(axis=1)
        table = np.stack([points[nearest == entry].mean(axis=0) for entry in range(entries)])
    low, high = (end[0, nearest] for end in cells.of_palettes(table[None], np.zeros_like(table[None])))
    assert ((low <= points) & (points <= high)).all()
    assert not ((low <= -points) & (-points <= high)).all()
