import pytest

from pytree_nb.core._analysis.repeated_layers import folded, role_of

MODEL = [
    *(f"h.{i}.{part}" for i in range(5) for part in ("ln.weight", "mlp.0.bias", "mlp.2.bias")),
    *("head.weight", "head.bias"),
]


@pytest.mark.parametrize(
    ("path", "role"),
    [
        ("h.3.ln_1.weight", "h.*.ln_1.weight"),
        ("layers_3/Dense_1/kernel", "layers_*/Dense_1/kernel"),
        ("h/10/experts/7/w1", "h/*/experts/*/w1"),
        ("fc2.bias", "fc2.bias"),
    ],
)
@pytest.mark.every_case
def test_a_role_is_a_path_without_its_layers_numbers(path, role):
    assert role_of(path) == role


@pytest.mark.parametrize(
    ("chosen", "text"),
    [
        (lambda x: True, "*"),
        (lambda x: "head" in x, "head"),
        (lambda x: x.endswith("weight"), "h.*.ln.weight, head.weight"),
        (lambda x: "mlp.2" in x, "h.*.mlp.2.bias"),
        (lambda x: x[2] in "0124", "h.{0-2,4}"),
        (lambda x: "mlp.0" in x or x == "h.1.mlp.2.bias", "h.*.mlp.0.bias, h.1.mlp"),
    ],
)
@pytest.mark.every_case
def test_paths_fold_into_patterns_that_take_no_others(chosen, text):
    assert folded([*filter(chosen, MODEL)], MODEL) == text
