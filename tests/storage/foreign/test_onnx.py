"""The weights of ONNX models, against the `onnx` package."""

import math
import pickle
import random
import sys

import numpy as np
import onnx
import pytest
from foreign_files import assert_same, bytes_read, onnx_model
from onnx import TensorProto, helper, numpy_helper

import pytree_nb as pt

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
KINDS = {name: n for name, n in TensorProto.DataType.items() if name not in ("UNDEFINED", "STRING")}


def saved(path, model):
    path.write_bytes(model.SerializeToString())
    return path


def tensor(name, values=GRID):
    return numpy_helper.from_array(np.asarray(values), name)


def varint(value):
    return bytes([value & 127 | 128]) + varint(value >> 7) if value > 127 else bytes([value])


def sized(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def constant(name, values):
    return helper.make_node("Constant", [], [name], value=tensor("", values))


def varied_model():
    def branch(sign):
        return helper.make_graph([], "g", [], [], [tensor("w", sign * GRID)])

    nodes = [
        helper.make_node("If", ["c"], ["out"], then_branch=branch(1), else_branch=branch(-1)),
        helper.make_node("Many", [], ["ys"], bodies=[branch(2), branch(3)]),
        helper.make_node("ConstantOfShape", ["s"], ["zeros"], value=tensor("", [0.0])),
        *(constant("bias", [1.5]), constant("two", 2.0), constant("shape", [4, 6])),
    ]
    values = tensor("thin", [5.0, 7.0])
    sparse = [helper.make_sparse_tensor(values, tensor("", [1, 5]), [2, 3])]
    values.name = "rows"
    sparse.append(helper.make_sparse_tensor(values, tensor("", [[0, 1], [1, 2]]), [2, 3]))
    words = helper.make_tensor("words", TensorProto.STRING, [2, 1], ["café", ""])
    half = helper.make_tensor("half", TensorProto.FLOAT16, [2], [1, -2])
    model = onnx_model([words, half], nodes, sparse_initializer=sparse)
    model.functions.append(helper.make_function("my", "Layer", [], [], [constant("k", GRID)], []))
    model.producer_name = "test"
    helper.set_model_props(model, {"labels": "cat,dog"})
    return model


@pytest.mark.parametrize("raw", [True, False], ids=["raw", "typed"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_data_type_gives_what_onnx_gives(kind, raw, tmp_path):
    dtype, rng = helper.tensor_dtype_to_np_dtype(KINDS[kind]), np.random.default_rng(0)
    tensors = []
    for shape in [(5, 7), (), (0, 3)]:
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            values = rng.integers(limits.min, limits.max, shape, dtype)
        else:
            values = np.asarray(rng.integers(-2, 7, shape) * (1 + 2j if dtype.kind == "c" else 1))
            values = (abs(values) + 1 if "E8M0" in kind else values).astype(dtype)
        name, values = f"w{len(shape)}{math.prod(shape)}", np.asarray(values)
        made = tensor(name, values) if raw else helper.make_tensor(name, KINDS[kind], shape, values)
        tensors.append(made)
    path = saved(tmp_path / "m", onnx_model(tensors))
    found = pt.restore(path)
    for made in tensors:
        assert_same(found[made.name], numpy_helper.to_array(made))
    lazy = pickle.loads(pickle.dumps(pt.open(path)["w235"]))
    for index in [np.s_[1], np.s_[3:, 2:5], np.s_[4, 6:]]:
        assert_same(lazy[index], numpy_helper.to_array(tensors[0])[index])


def test_long_runs_of_varints_cross_blocks(tmp_path):
    values = np.random.default_rng(0).integers(-(2**40), 2**40, 100_000)
    made = helper.make_tensor("w", TensorProto.INT64, values.shape, values)
    assert_same(pt.restore(saved(tmp_path / "m", onnx_model([made])))["w"], values)


def test_values_in_fields_of_their_own_and_packed_shapes_are_read(tmp_path):
    floats = b"".join(b"\x25" + np.float32(x).tobytes() for x in (1, 2))
    first = sized(1, b"\2\1") + b"\x10\1" + floats + sized(8, b"a")
    second = b"\x08\3\x10\7\x38\5" + sized(7, varint(300) + b"\6") + sized(8, b"b")
    (tmp_path / "m").write_bytes(b"\x08\x08" + sized(7, sized(5, first) + sized(5, second)))
    expected = onnx.load_from_string((tmp_path / "m").read_bytes()).graph.initializer
    assert not pt.diff(tmp_path / "m", {x.name: numpy_helper.to_array(x) for x in expected})


def test_subgraphs_constants_functions_and_sparse_arrays_are_read(tmp_path, monkeypatch):
    path = saved(tmp_path / "m", varied_model())
    monkeypatch.setitem(sys.modules, "onnx", None)
    dense = np.array([[0, 5.0, 0], [0, 0, 7]])
    expected = {
        "out": {"then_branch": {"w": GRID}, "else_branch": {"w": -GRID}},
        "ys": {"bodies": {"0": {"w": 2 * GRID}, "1": {"w": 3 * GRID}}},
        **{"bias": np.array([1.5]), "thin": dense, "rows": dense, "my:Layer": {"k": GRID}},
        **{"words": [["café"], [""]], "half": np.array([1, -2], np.float16)},
    }
    assert not pt.diff(path, expected)
    assert pt.open(path).metadata == {"producer_name": "test", "labels": "cat,dog"}


@pytest.mark.parametrize("together", [True, False])
def test_external_data_is_read_lazily(together, tmp_path):
    arrays = {"a": np.random.default_rng(0).random((500, 500)), "b": GRID}
    model = onnx_model([tensor(key, x) for key, x in arrays.items()])
    options = {"all_tensors_to_one_file": together, "location": "m.data", "size_threshold": 0}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, **options)
    assert not pt.diff(tmp_path / "m.onnx", arrays)
    start = bytes_read()
    assert_same(pt.open(tmp_path / "m.onnx")["a"][7], arrays["a"][7])
    assert bytes_read() - start < 100_000
    data = tmp_path / ("m.data" if together else "a")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(pt.CorruptCheckpointError, match=f"{data.name}: .*cut short"):
        pt.open(tmp_path / "m.onnx")
    data.unlink()
    with pytest.raises(pt.CheckpointError, match=f"lacks the file '{data.name}'"):
        pt.open(tmp_path / "m.onnx")


def external(name, location):
    made = TensorProto(name=name, data_type=TensorProto.UINT8, dims=[1 << 20])
    made.data_location = TensorProto.EXTERNAL
    made.external_data.add(key="location", value=location)
    return made


@pytest.mark.parametrize("location", ["../secret", "absolute", "link"])
def test_external_data_stays_within_the_models_folder(location, tmp_path):
    (tmp_path / "secret").write_bytes(bytes(1 << 20))
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "link").symlink_to(tmp_path / "secret")
    made = external("w", location.replace("absolute", str(tmp_path / "secret")))
    with pytest.raises(pt.CheckpointError, match="points outside its folder"):
        pt.open(saved(tmp_path / "model" / "m.onnx", onnx_model([made])))


def test_what_is_not_understood_costs_no_other_weight(tmp_path):
    future, piece = tensor("future"), tensor("piece")
    future.data_type, piece.segment.end = 99, 24
    opened = pt.open(saved(tmp_path / "m", onnx_model([future, piece, tensor("w")])))
    assert_same(opened["w"], GRID)
    for name, match in [("future", "data type 99 is unknown"), ("piece", "one segment")]:
        with pytest.raises(pt.CheckpointError, match=match):
            opened[name][...]


def test_a_model_without_weights_is_not_read_as_empty(tmp_path):
    with pytest.raises(pt.CheckpointError, match="ONNX model with no weights"):
        pt.open(saved(tmp_path / "m", onnx_model([], [helper.make_node("Relu", ["x"], ["y"])])))


def test_a_small_model_cannot_build_something_huge(tmp_path):
    def refused(model, match):
        (tmp_path / "m").write_bytes(model if type(model) is bytes else model.SerializeToString())
        with pytest.raises(pt.CheckpointError, match=match):
            pt.restore(tmp_path / "m")

    sparse = helper.make_sparse_tensor(tensor("w", [1.0]), tensor("", [0]), [10**6, 10**6])
    refused(onnx_model([], sparse_initializer=[sparse]), "declares .* past the limit")
    (tmp_path / "data").write_bytes(bytes(1 << 20))
    refused(onnx_model([external(str(i), "data") for i in range(1500)]), "past the limit")
    for kind in (TensorProto.FLOAT, TensorProto.INT64, TensorProto.INT4):
        refused(onnx_model([TensorProto(name="w", data_type=kind, dims=[10**8])]), "does not fit")
    hollow = TensorProto(name="w", data_type=TensorProto.STRING, dims=[10**9, 0])
    refused(onnx_model([hollow]), "limit of 100,000 strings")
    graph = b""
    for _ in range(500):
        graph = sized(1, sized(5, sized(6, graph)))
    refused(b"\x08\x08" + sized(7, graph), "limit of 200 levels")


def test_changed_bytes_give_a_tree_or_one_of_our_errors(tmp_path):
    sound, rng, errors = varied_model().SerializeToString(), random.Random(0), 0
    for _ in range(150):
        data = bytearray(sound)
        data[rng.choice([i for i, byte in enumerate(data) if byte])] = rng.randrange(256)
        (tmp_path / "m.onnx").write_bytes(data)
        try:
            pt.restore(tmp_path / "m.onnx")
        except pt.CheckpointError:
            errors += 1
    assert 0 < errors < 150


@pytest.mark.slow
def test_a_published_model_gives_what_onnx_gives():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    expected = {x.name: numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}
    start = bytes_read()
    opened = pt.open(path)
    assert bytes_read() - start < 3_000_000  # of 90 MB
    assert not pt.diff(opened, expected)
