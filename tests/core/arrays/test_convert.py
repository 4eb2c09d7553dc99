"""A conversion of ours rounds, or is refused. It makes no Inf, NaN or wrapped integer."""

import itertools
import math

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import pytree_nb as pt
from pytree_nb.core._arrays.convert import OutOfRangeError, converted

FLOATS = [
    "float16",
    "float32",
    "float64",
    *(x for x in dir(ml_dtypes) if x[0] in "bf" and "oat" in x),
]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4, 8, 16, 32, 64)]


def dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def ends(name):
    info = (ml_dtypes.finfo if "float" in name else ml_dtypes.iinfo)(dtype(name))
    return np.array([info.min, info.max], dtype(name))


def test_the_ends_of_every_dtype_are_rounded_or_refused_in_every_other():
    refused = 0
    for source, target in itertools.permutations(FLOATS + INTEGERS, 2):
        low, high = map(float, ends(target))
        for value in ends(source):
            number, case = float(value), (source, target, value)
            try:
                found = float(converted(np.array([value]), dtype(target), "It")[0])
            except OutOfRangeError:
                refused += 1
                assert not low < number < high, case
            else:
                assert math.isfinite(found), case
                assert abs(found - number) <= max(1, abs(number) / 2), case
    assert refused > 300


@pytest.mark.parametrize("target", FLOATS + INTEGERS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_stays_what_it_is_or_is_refused(target, value):
    with np.errstate(invalid="ignore"):
        plain = np.array([value]).astype(dtype(target)).astype(float)
    if np.array_equal(plain, [value], equal_nan=True):
        assert repr(converted(np.array([value]), dtype(target), "It").astype(float)) == repr(plain)
    else:
        with pytest.raises(OutOfRangeError, match=f"It holds {value}, .* fit in {target}"):
            converted(np.array([value]), dtype(target), "It")


@pytest.mark.parametrize(
    ("values", "target"),
    [
        (np.array(1e6, "f4"), "f2"),
        (np.array([1, 70000], "i4"), "f2"),
        (np.array([500], "f2"), ml_dtypes.float8_e4m3fn),
        (np.array([7], "f2"), ml_dtypes.float4_e2m1fn),
        (np.array([1e300j]), "c8"),
        (np.array(["9999-01-01"], "M8[D]"), "M8[ns]"),
    ],
)
def test_a_restore_refuses_a_cast_out_of_range(values, target, tmp_path):
    pt.save({"w": values}, tmp_path / "m.h5")
    for source in ({"w": values}, tmp_path / "m.h5"):
        with pytest.raises(pt.MismatchError, match=r"Nothing was restored: 'w' holds .* not fit"):
            pt.restore(source, {"w": np.zeros(values.shape, target)}, cast=True)


def test_a_merged_weight_that_its_dtype_cannot_hold_is_refused(tmp_path):
    factors = {"fc.lora_A.weight": np.full((1, 3), 1e3), "fc.lora_B.weight": np.full((2, 1), 1e3)}
    pt.save(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    with pytest.raises(ValueError, match=r"fc\.weight.* does not fit in float16"):
        pt.restore(pt.merge_lora({"fc.weight": np.zeros((2, 3), "f2")}, tmp_path))


def test_a_saved_array_is_not_truncated_to_go_beside_one_of_jax(tmp_path):
    pt.save([np.array([2**40 + 1])], tmp_path / "m.h5")
    found = pt.map(lambda _, saved: saved, [jnp.zeros(1)], pt.open(tmp_path / "m.h5"))
    assert found[0].tolist() == [2**40 + 1]
