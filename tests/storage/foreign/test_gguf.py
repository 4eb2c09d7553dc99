"""GGUF files, as the gguf package and llama.cpp write them."""

import os
import pickle
import struct
import subprocess
import sys
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import program

import pytree_nb as pt
from pytree_nb.storage._places.file_range import FileRange

RNG = np.random.default_rng(0)
DECODED = sorted({Type.F16, *gguf.quants._type_traits})


def write(path, tensors, describe=lambda writer: None, **options):
    """Each tensor is an array, or its bytes and its type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    describe(writer)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def noise(kind, *shape):
    values, nbytes = gguf.GGML_QUANT_SIZES[kind]
    return RNG.integers(0, 256, (*shape[:-1], shape[-1] // values * nbytes), np.uint8), kind


def text(value):
    return struct.pack("<Q", len(value)) + value


def by_hand(path, keys=(), tensors=(), data=b"", version=3):
    head = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join(keys)
    for name, shape, code, start in tensors:
        head += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, code, start)
    path.write_bytes(head + bytes(-len(head) % 32) + data)
    return path


@pytest.mark.parametrize("kind", DECODED, ids=lambda kind: kind.name)
def test_each_type_has_the_values_that_the_package_decodes(tmp_path, kind):
    data, _ = tensor = noise(kind, 2, 3, 768)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, kind)
    leaf = pickle.loads(pickle.dumps(pt.open(write(tmp_path / "m.gguf", {"w": tensor}))["w"]))
    assert (leaf.shape, leaf.dtype) == ((2, 3, 768), np.float32)
    assert leaf._packing == (kind.name, data.nbytes)
    for index in (..., 1, np.s_[:, 1:, 250:515], np.s_[1, 2, 767], np.s_[..., 700:3:-7]):
        np.testing.assert_array_equal(leaf[index], expected[index], strict=True)


def test_values_that_float32_cannot_hold_keep_their_dtype(tmp_path):
    tensors = {"f8": np.array([0.1, 1e300]), "f4": np.array([[0.1, 2, 3]], "f4")}
    tensors |= {x: np.array([np.iinfo(x).max, -1], x) for x in ("i1", "i2", "i4", "i8")}
    restored = pt.restore(write(tmp_path / "m.gguf", tensors))
    for name, expected in tensors.items():
        np.testing.assert_array_equal(restored[name], expected, strict=True)


def test_version_2_with_a_scalar_and_an_empty_tensor_opens(tmp_path):
    half = np.array([1.5], ml_dtypes.bfloat16).tobytes()
    tensors = [(b"one", (), Type.BF16, 0), (b"none", (32, 0), Type.Q8_0, 32)]
    tree = pt.restore(by_hand(tmp_path / "m", tensors=tensors, data=half, version=2))
    assert (tree["one"].shape, tree["one"], tree["none"].shape) == ((), 1.5, (0, 32))


@pytest.mark.parametrize("alignment", [8, 64, 4096])
def test_a_files_own_alignment_is_kept_to(tmp_path, alignment):
    tensors = {"a": np.arange(3, dtype="f4"), "b": np.arange(5, dtype="i2")}
    path = write(tmp_path / "m.gguf", tensors, lambda x: x.add_custom_alignment(alignment))
    assert not pt.diff(tensors, path)


def test_a_type_that_is_not_decoded_is_named_and_costs_no_other_leaf(tmp_path):
    tensors = [(b"k", (256,), Type.Q8_K, 0), (b"new", (4,), 999, 0), (b"ok", (1,), Type.I8, 0)]
    opened = pt.open(by_hand(tmp_path / "m.gguf", tensors=tensors, data=b"\7" * 320))
    assert opened["ok"][0] == 7
    for name, words in [("k", "does not decode its type, Q8_K"), ("new", "the number 999")]:
        with pytest.raises(pt.CheckpointError, match=words):
            opened[name][...]


def test_a_slice_reads_about_the_slice_and_little_memory(tmp_path, monkeypatch):
    leaf = pt.open(write(tmp_path / "m.gguf", {"w": noise(Type.Q4_K, 2048, 4096)}))["w"]
    sizes, read = [], FileRange.read
    monkeypatch.setattr(FileRange, "read", lambda *args: sizes.append(args[2]) or read(*args))
    assert leaf[1000:1002, 256:300].shape == (2, 44) and sum(sizes) < 3 * 4096 * 144 // 256
    tracemalloc.start()
    try:
        assert leaf[...].nbytes * 1.4 > tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_metadata_has_plain_values_and_survives_converting(tmp_path):
    tokens = [f"▁t{i}" for i in range(20_000)]

    def describe(writer):
        writer.add_token_list(tokens)
        writer.add_token_scores([0.5, -1.0])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_array("bytes", [b"\xffa"])
        writer.add_bool("flag", True)
        writer.add_uint64("large", 2**64 - 1)

    path = write(tmp_path / "m.gguf", {"w": np.ones(2, "f2")}, describe)
    expected = {
        **{"general.architecture": "llama", "tokenizer.ggml.tokens": tokens},
        **{"tokenizer.ggml.scores": [0.5, -1.0], "nested": [[1, 2], [3]], "bytes": ["\\xffa"]},
        **{"flag": True, "large": 2**64 - 1},
    }
    assert (pt.open(path).format, pt.open(path).metadata) == ("gguf", expected)
    pt.save(path, tmp_path / "m.h5")
    assert pt.open(tmp_path / "m.h5").metadata == expected
    with pytest.warns(pt.PytreeWarning, match="metadata becomes JSON"):
        pt.save(path, tmp_path / "m.safetensors")
    assert not pt.diff(tmp_path / "m.safetensors", {"w": np.ones(2, "f4")})


def test_a_big_endian_file_is_refused_by_name(tmp_path):
    path = write(tmp_path / "m.gguf", {"w": np.ones(2, "f4")}, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(pt.CheckpointError, match="big-endian GGUF") as caught:
        pt.open(path)
    assert "damaged" not in str(caught.value)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    path = write(tmp_path / "m.gguf", {"w": np.ones(2, "f4")})
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(pt.CheckpointError, match=r"pytree-nb\[gguf\]"):
        pt.open(path)


def array_key(*counts_of):
    return text(b"k") + struct.pack("<I", 9) + b"".join(struct.pack("<IQ", *x) for x in counts_of)


BYTE = text(b"k") + struct.pack("<IB", 0, 1)
BAD = {
    "version 1": {"version": 1},
    "version 4": {"version": 4},
    "cut short": {"keys": [array_key((8, 2**60))]},
    "limit of 8,000,000 values": {"keys": [array_key((0, 9 << 20))], "data": bytes(9 << 20)},
    "limit of 16 levels": {"keys": [array_key(*[(9, 1)] * 5000)]},
    "unknown type 13": {"keys": [array_key((13, 1))], "data": bytes(32)},
    "key 'k' twice": {"keys": [BYTE, BYTE]},
    "tensor 'w' twice": {"tensors": [(b"w", (1,), 0, 0)] * 2, "data": bytes(4)},
    "not a positive integer": {"keys": [text(b"general.alignment") + struct.pack("<II", 4, 0)]},
    "multiple of 32": {"tensors": [(b"w", (1,), 0, 4)], "data": bytes(8)},
    "no whole blocks of 32": {"tensors": [(b"w", (33,), Type.Q8_0, 0)], "data": bytes(99)},
    "may have been cut short": {"tensors": [(b"w", (2**40, 2**40), 0, 0)], "data": bytes(4)},
    "times its size": {
        "tensors": [(b"%d" % i, (1 << 18,), 0, 0) for i in range(2000)],
        "data": bytes(1 << 20),
    },
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_header_is_refused_with_its_cause(tmp_path, words):
    with pytest.raises(pt.CheckpointError, match=words):
        pt.open(by_hand(tmp_path / "m.gguf", **BAD[words]))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    def describe(writer):
        writer.add_token_list(["a", "bc"])
        writer.add_array("nested", [[1.5], [2.5]])
        writer.add_custom_alignment(16)
        writer.add_uint16("split.count", 1)

    tensors = {"q": noise(Type.Q4_0, 2, 32), "h": np.ones((2, 2), "f2"), "i": np.arange(2)}
    return write(tmp_path_factory.mktemp("gguf") / "m.gguf", tensors, describe).read_bytes()


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(4, 400), st.binary(min_size=1, max_size=8)), max_size=3),
    st.none() | st.integers(4, 500),
)
def test_a_mangled_file_gives_arrays_or_our_error(tmp_path, sound, patches, cut):
    data = bytearray(sound)
    for at, patch in patches:
        data[at : at + len(patch)] = patch
    (path := tmp_path / "m.gguf").write_bytes(data[:cut])
    try:
        tree = pt.restore(path)
    except pt.CheckpointError as error:
        assert "m.gguf" in str(error)
    else:
        assert all(x.nbytes < 100 * len(data) for x in tree.values())


def split(folder, count=3, name="m", per_part=2, start=0):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {f"w{start + i}": np.full(4, i, "f4") for i in range(count * per_part)}
    write(folder / f"{name}.gguf", tensors, split_max_tensors=per_part)
    return tensors, sorted(folder.glob(f"{name}-*.gguf"))


def test_any_part_opens_the_whole_model(tmp_path):
    tensors, parts = split(tmp_path, 18)
    for part in parts[0], parts[7], parts[-1]:
        assert list(pt.open(part)) == list(tensors) and not pt.diff(tensors, part)
        assert pt.open(part).metadata["general.architecture"] == "llama"


def test_parts_are_found_through_the_links_of_the_hubs_cache(tmp_path):
    tensors, parts = split(tmp_path / "models--a--b" / "blobs")
    (snapshot := tmp_path / "models--a--b" / "snapshots" / "main").mkdir(parents=True)
    for i, part in enumerate(parts):
        (snapshot / part.name).symlink_to(part.rename(part.with_name(f"hash{i}")))
    assert not pt.diff(tensors, snapshot / parts[1].name)


def test_a_missing_or_renamed_part_is_an_error(tmp_path):
    _, parts = split(tmp_path)
    alone = parts[1].rename(tmp_path / "other.gguf")
    with pytest.raises(pt.CheckpointError, match=r"lacks m-00002-of-00003\.gguf"):
        pt.open(parts[0])
    with pytest.raises(pt.CheckpointError, match=r"part 2 of 3 .* end in -00002-of-00003\.gguf"):
        pt.open(alone)


@pytest.mark.parametrize(
    ("options", "number", "words"),
    [
        ({}, 2, "its split.no is 2, not 1"),
        ({"count": 4}, 1, "its split.count is 4, not 3"),
        ({"per_part": 3}, 1, "its split.tensors.count is 9, not 6"),
        ({"start": 1}, 1, "two of them hold w4"),
    ],
)
def test_a_part_of_another_model_is_an_error(tmp_path, options, number, words):
    _, parts = split(tmp_path)
    os.replace(split(tmp_path / "other", **options)[1][number], parts[1])
    with pytest.raises(pt.CheckpointError, match=words):
        pt.open(parts[0])


def llama_cpp(name, *arguments):
    subprocess.run([program(name), *map(str, arguments)], check=True, capture_output=True)


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    def describe(writer):
        writer.add_block_count(2)
        writer.add_context_length(8)
        writer.add_embedding_length(256)
        writer.add_feed_forward_length(256)
        writer.add_head_count(4)
        writer.add_layer_norm_rms_eps(1e-5)

    layers = [f"attn_{x}" for x in ("q", "k", "v", "output")] + ["ffn_up", "ffn_down", "ffn_gate"]
    names = ["token_embd", "output", *(f"blk.{i}.{x}" for i in range(2) for x in layers)]
    tensors = {f"{x}.weight": RNG.normal(0, 0.02, (256, 256)).astype("f2") for x in names}
    tensors["output_norm.weight"] = np.ones(256, "f4")
    return write(tmp_path_factory.mktemp("llama") / "f16.gguf", tensors, describe)


@pytest.mark.slow
@pytest.mark.parametrize("mix", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_XS", "Q8_0"])
def test_llama_cpps_quants_have_the_values_that_it_decodes_itself(tmp_path, tiny_llama, mix):
    quantized, back = tmp_path / "q.gguf", tmp_path / "back.gguf"
    llama_cpp("llama-quantize", tiny_llama, quantized, mix, 1)
    llama_cpp("llama-quantize", "--allow-requantize", quantized, back, "F32", 1)
    expected = {x.name: np.array(x.data) for x in gguf.GGUFReader(back).tensors}
    assert {x.dtype.name for x in expected.values()} == {"float32"}
    assert not pt.diff(expected, quantized, atol=1e-8)
    assert mix.removesuffix("_M") in {
        x._packing.name for x in pt.open(quantized).values() if x._packing
    }


@pytest.mark.slow
def test_a_diff_ranks_the_layers_of_llama_cpps_split_k_quants(tmp_path, tiny_llama):
    llama_cpp("llama-quantize", tiny_llama, tmp_path / "q.gguf", "Q4_K_M", 1)
    llama_cpp("llama-gguf-split", "--split-max-tensors", 6, tmp_path / "q.gguf", tmp_path / "q")
    part, merged = tmp_path / "q-00002-of-00003.gguf", tmp_path / "merged.gguf"
    llama_cpp("llama-gguf-split", "--merge", tmp_path / "q-00001-of-00003.gguf", merged)
    assert not pt.diff(part, merged)
    before = {x.name: x.data.astype("f8") for x in gguf.GGUFReader(tiny_llama).tensors}
    expected = {}
    for x in gguf.GGUFReader(tmp_path / "q.gguf").tensors:
        gap = np.linalg.norm(gguf.dequantize(x.data, x.tensor_type) - before[x.name])
        expected[x.name] = gap / np.linalg.norm(before[x.name]), x.tensor_type.name
    del expected["output_norm.weight"]
    rows = pt.diff(tiny_llama, part).records()
    assert [x["path"] for x in rows] == sorted(expected, key=expected.get, reverse=True)
    for row in rows:
        error, kind = expected[row["path"]]
        assert (row["before"], row["after"]) == ("F16[256, 256]", f"{kind}[256, 256]")
        assert row["rel_l2"] == pytest.approx(error)
    assert (rows[0]["after"][:4], rows[-1]["after"][:4]) == ("Q4_K", "Q6_K")


def test_a_diff_with_a_half_precision_model_shows_figures_and_stored_types(tmp_path):
    base = {f"w{i}": RNG.normal(size=(2, 32)).astype(ml_dtypes.bfloat16) for i in range(150)}
    packed = {k: (gguf.quantize(x.astype("f4"), Type.Q4_0), Type.Q4_0) for k, x in base.items()}
    path = write(tmp_path / "m.gguf", packed)
    found = pt.diff(base, path)
    assert len(found.changed) == len(found.recast) == 150 and len(found.records()) == 300
    lines = repr(found).splitlines()[2:]
    assert len(lines) == 150 and all("bfloat16[2, 32]  Q4_0[2, 32]" in x for x in lines)
    errors = [float(x.split()[6]) for x in lines]
    assert errors == sorted(errors, reverse=True) and 0.03 < errors[-1] < errors[0] < 0.2
    assert "GGUF has names" not in repr(found)
    assert "GGUF has names" in repr(pt.diff({"model.w": base["w0"]}, path))
    assert not pt.diff(path, pt.dequantize(path))
