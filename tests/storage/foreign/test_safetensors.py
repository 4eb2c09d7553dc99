"""We open just those safetensors files that the format's own library opens."""

import json
import random

import pytest
import safetensors

import pytree_nb as pt

DTYPES = [
    *("BOOL", "U8", "U16", "U32", "U64", "I8", "I16", "I32", "I64", "F16", "BF16", "F32", "F64"),
    *("C64", "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0"),
    *("F4", "F6_E2M3", "F6_E3M2", "F2", "f32"),
]
ODD_VALUES = [None, True, "", "8", 2.0, -1, 2**64, {}, [], [[2]], [0], [2], [0, 8, 8]]
ODD_VALUES += [[2.0], [True, 2], [-1, -2], [10**12], [8, 0], [0, 8.0], [False, 8], [2**64, 0]]
ENTRY = '"dtype":"F32","shape":[2],"data_offsets":[0,8]'


@pytest.fixture
def opens(tmp_path):
    """Whether a file opens, once we and the library have agreed on that and on what it holds."""

    def judge(header, size=8):
        text = header if isinstance(header, bytes) else json.dumps(header).encode()
        (path := tmp_path / "m").write_bytes(len(text).to_bytes(8, "little") + text + bytes(size))
        try:
            with safetensors.safe_open(path, "numpy") as file:
                theirs = set(file.keys()), file.metadata() or {}
        except safetensors.SafetensorError:
            with pytest.raises(pt.CheckpointError):
                pt.open(path)
            return False
        assert (set(opened := pt.open(path)), opened.metadata) == theirs
        return True

    return judge


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_takes_its_own_number_of_bytes(opens, dtype):
    for count in (3, 4):
        sizes = {count * bits // 8 for bits in (4, 6, 8, 16, 32, 64)}
        entry = {"dtype": dtype, "shape": [count]}
        fitting = [n for n in sizes if opens({"w": entry | {"data_offsets": [0, n]}}, n)]
    assert len(fitting) == (dtype not in ("F2", "f32"))


@pytest.mark.parametrize("field", ["dtype", "shape", "data_offsets", "unknown"])
def test_fields_of_the_wrong_kind(opens, field):
    entry = json.loads(f"{{{ENTRY}}}")
    assert opens({"w": {k: x for k, x in entry.items() if k != field}}) == (field == "unknown")
    for value in ODD_VALUES:
        opens({"w": entry | {field: value}})
        opens({"w": entry | {"shape": [], "data_offsets": [0, 4], field: value}}, 4)


def test_metadata_is_text_by_name(opens):
    for value in [*ODD_VALUES, "\ud800"]:
        opens({"__metadata__": value}, 0)
        assert opens({"__metadata__": {"k": value}}, 0) == (value in ("", "8"))


@pytest.mark.parametrize(
    ("text", "is_sound"),
    [
        (b'{"w":{ENTRY}}   ', True),
        (b'{"w":{ENTRY},"w":{ENTRY}}', True),
        (b'{"w":{ENTRY}}\0', False),
        (b'{"w":{ENTRY}}{}', False),
        (b'{"w":{ENTRY},"v":{ENTRY}}', False),
        (b'{"w":{ENTRY,"dtype":"I32"}}', False),
        (b'{"w":{ENTRY},"__metadata__":{},"__metadata__":{}}', False),
        (b'{"\xff":{ENTRY}}', False),
        (b'{"\\ud800":{ENTRY}}', False),
        (b'{"w":1}', False),
        (f'{{"w":{{{ENTRY}}}}}'.encode("utf-16-le"), False),
    ],
)
def test_the_text_of_a_header(opens, text, is_sound):
    assert opens(text.replace(b"ENTRY", ENTRY.encode())) == is_sound


def test_arrays_must_fill_the_file_without_gap_or_overlap(opens):
    rng, verdicts = random.Random(0), set()
    for _ in range(300):
        entries, at = [], 0
        for name in "abc":
            start, count = max(at + rng.choice([0] * 8 + [-1, 1]), 0), rng.randrange(3)
            at = start + count
            entries.append((name, {"dtype": "U8", "shape": [count], "data_offsets": [start, at]}))
        rng.shuffle(entries)
        verdicts.add(opens(dict(entries), max(at + rng.choice([0, 0, 0, -1, 1]), 0)))
    assert verdicts == {True, False}
