"""PyTorch's tensors, modules and optimizers."""

import functools

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.utils._cxx_pytree  # registers torch.Size with optree, too
from exact import assert_same
from torch import nn

import pytree_nb as pt
from pytree_nb.core._arrays import torch_adapter


def model(seed, tied=True, width=4):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, width))
    if tied:
        net[2].weight = net[0].weight
    return net


def trained(net, **options):
    optimizer = torch.optim.AdamW(net.parameters(), **options)
    net(torch.randn(3, net[0].in_features)).square().sum().backward()
    optimizer.step()
    return optimizer


def test_dtypes_parameters_and_gradient_flags_come_back(saved):
    dtypes = [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.bool, torch.complex64]
    tree = [torch.arange(6.0).reshape(2, 3).to(dtype).T for dtype in dtypes]
    tree += [nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2), False), torch.tensor(3)]
    tree += [torch.ones(2, requires_grad=True), torch.empty(0, 2), torch.ones(1_000_000)[:3]]
    tree += [torch.Size([1, 2]), torch.float16, torch.device("cpu")]
    assert_same(pt.restore(saved(tree)), tree)


@pytest.mark.recent
def test_a_dtype_that_numpy_lacks_comes_back(saved):
    packed = torch.arange(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert_same(pt.restore(saved(packed)), packed)


def test_a_generator_and_a_conjugate_view_keep_their_values(saved):
    generator, z = torch.Generator().manual_seed(5), torch.tensor([1 + 2j]).conj()
    found = pt.restore(saved([generator, z]))
    assert torch.rand(1, generator=found[0]) == torch.rand(1, generator=generator)
    assert found[1].item() == 1 - 2j


def test_libraries_convert_bit_for_bit(saved):
    tensor, array = (
        torch.tensor([1.5, -3], dtype=torch.bfloat16),
        np.array([1.5, -3], ml_dtypes.bfloat16),
    )
    assert_same(pt.restore(saved(tensor), to="numpy"), array)
    assert_same(pt.restore(saved(array), to="torch"), tensor)
    assert_same(pt.restore(saved(np.array([1, 2], ">i4")), to="torch"), torch.tensor([1, 2]).int())
    with pytest.raises(pt.MismatchError, match="PyTorch has no dtype"):
        pt.restore(saved(np.array(["a"])), to="torch")


def test_a_module_comes_back_as_a_state_dict_that_it_loads(saved):
    source = model(0)
    found = pt.restore(saved(source))
    assert_same(found, source.state_dict())
    assert found["0.weight"] is found["2.weight"]
    assert found._metadata == source.state_dict()._metadata


def test_a_module_is_loaded_in_place_and_keeps_its_tie(saved):
    target = model(1)
    parameters = list(target.parameters())
    assert pt.restore(saved(model(0)), target) is target
    assert_same(target.state_dict(), model(0).state_dict())
    assert list(map(id, target.parameters())) == list(map(id, parameters))


@pytest.mark.parametrize("as_dict", [False, True])
def test_differing_values_for_a_tied_parameter_raise_and_change_nothing(saved, as_dict):
    target = model(1)
    with pytest.raises(pt.MismatchError, match=r"2\.weight: the template ties it to '0\.weight'"):
        pt.restore(saved(model(0, tied=False)), target.state_dict() if as_dict else target)
    assert_same(target.state_dict(), model(1).state_dict())


@pytest.mark.parametrize("form", ["copies", "once"])
def test_a_tie_may_be_saved_as_equal_copies_or_only_once(saved, form):
    state = {name: x.clone() for name, x in model(0).state_dict().items()}
    if form == "once":
        del state["0.weight"]
    assert_same(pt.restore(saved(state), model(1)).state_dict(), model(0).state_dict())


def test_a_module_on_the_meta_device_adopts_the_tensors(saved):
    with torch.device("meta"):
        target = model(1)
    pt.restore(saved(model(0)), target)
    assert_same(target.state_dict(), model(0).state_dict())
    assert target[0].weight is target[2].weight
    assert target[0].weight.requires_grad


@pytest.mark.parametrize("order", [("model", "opt"), ("opt", "model")])
@pytest.mark.parametrize("real_layer", [False, True])
def test_an_optimizer_trains_on_a_model_restored_from_the_meta_device(saved, order, real_layer):
    net = model(0)
    source = {"model": net, "opt": trained(net)}
    with torch.device("meta"):
        target = model(1)
    if real_layer:
        target[1] = nn.BatchNorm1d(4)
    target[0].weight.no_decay = True
    like = {"model": target, "opt": torch.optim.AdamW(target.parameters())}
    pt.restore(saved(source), {key: like[key] for key in order})
    for run in (source, like):
        run["opt"].zero_grad()
        run["model"](torch.eye(4)).square().sum().backward()
        run["opt"].step()
    assert not pt.diff(source, like)
    assert target[0].weight.no_decay


def test_what_stays_on_the_meta_device_is_named(saved):
    with torch.device("meta"):
        target = model(1)
        target.register_buffer("angles", torch.ones(2), persistent=False)
    path = saved({"model": model(0), "opt": trained(model(0))})
    with pytest.raises(pt.MismatchError, match="'opt' trains parameters on the meta device"):
        pt.restore(path, {"opt": torch.optim.AdamW(target.parameters())}, where="opt")
    with pytest.warns(UserWarning, match="no values: angles"):
        pt.restore(path, {"model": target}, where="model")


def test_another_kind_of_optimizer_is_refused_but_an_older_release_is_not(saved):
    state = trained(model(0), lr=0.5).state_dict()
    del state["param_groups"][0]["maximize"], state["param_groups"][0]["fused"]
    path, other = saved(state), torch.optim.SGD(model(1).parameters(), lr=0.1)
    with pytest.raises(pt.MismatchError, match="SGD needs momentum"):
        pt.restore(path, other)
    assert other.param_groups[0]["lr"] == 0.1
    assert pt.restore(path, torch.optim.AdamW(model(1).parameters())).param_groups[0]["lr"] == 0.5


def test_a_new_optimizer_takes_the_whole_saved_state_whatever_to_says(saved):
    source = trained(model(0), lr=0.5)
    target = torch.optim.AdamW(model(1).parameters())
    pt.restore(saved({"o": source}), {"o": target}, to="numpy")
    assert_same(target.state_dict(), source.state_dict())


def test_a_used_optimizer_goes_back_to_no_state(saved):
    target = trained(model(1))
    pt.restore(saved(torch.optim.AdamW(model(0).parameters())), target)
    assert not target.state


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"tied": False}, r"saved groups of \[5\] parameters, template \[6\]"),
        ({"width": 3}, "its parameter"),
    ],
)
def test_an_optimizer_that_does_not_fit_raises_before_the_model_is_loaded(saved, other, message):
    path, target = saved({"m": model(0), "o": trained(model(0))}), model(1)
    with pytest.raises(pt.MismatchError, match=message):
        pt.restore(path, {"m": target, "o": torch.optim.AdamW(model(1, **other).parameters())})
    assert_same(target.state_dict(), model(1).state_dict())


def test_where_leaves_the_rest_of_a_module_and_other_objects_alone(saved):
    path, target = saved({"m": model(0), "o": trained(model(0))}), model(1)
    optimizer = torch.optim.AdamW(target.parameters(), lr=0.7)
    pt.restore(path, {"m": target, "o": optimizer}, where="m/0")
    assert torch.equal(target[2].weight, model(0)[0].weight)
    assert torch.equal(target[2].bias, model(1)[2].bias)
    assert (optimizer.state, optimizer.param_groups[0]["lr"]) == ({}, 0.7)


def test_what_was_saved_on_a_gpu_loads_on_what_is_there(saved, monkeypatch):
    spec = torch_adapter.spec
    with monkeypatch.context() as patch:
        patch.setattr(
            torch_adapter, "spec", lambda x: spec(x)._replace(traits={"device": "cuda:63"})
        )
        path = saved(torch.ones(2))
    assert pt.restore(path).cpu().tolist() == [1, 1]


def test_a_sparse_tensor_is_refused_by_path(saved):
    with pytest.raises(pt.CheckpointError, match="'g': a sparse"):
        saved({"g": torch.eye(3).to_sparse()})


def test_a_node_registered_only_with_torch_is_opened(saved):
    class Cache:
        def __init__(self, keys):
            self.keys = keys

    torch.utils._pytree.register_pytree_node(
        Cache, lambda c: ([c.keys], None), lambda x, _: Cache(*x)
    )
    assert_same(pt.restore(saved(Cache(torch.ones(2)))).keys, torch.ones(2))


def test_every_function_takes_a_module_and_counts_its_tie_once():
    net, calls = model(0), []
    halved = pt.map(lambda x: calls.append(1) or x.bfloat16(), net, where="*weight")
    assert len(calls) == 2
    assert halved["0.weight"] is halved["2.weight"]
    assert pt.diff(net, halved).recast == ["0.weight", "1.weight", "2.weight"]
    assert pt.stats(net)["0.bias"].min == net[0].bias.min().item()
    assert not pt.check(net)
    assert net[0].weight.dtype == torch.float32


UNPLAIN = {
    "coo": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
    "quantized": lambda x: torch.quantize_per_tensor(x.nan_to_num(), 0.5, 0, torch.qint8),
    "nested": lambda x: torch.nested.nested_tensor([x[0], x[1, :1]], layout=torch.jagged),
    "subclass": lambda x: x.as_subclass(Marked),
}


class Marked(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", UNPLAIN)
def test_diff_tells_whether_tensors_that_are_no_plain_arrays_are_equal(kind):
    def make(kind, x):
        return {"t": UNPLAIN[kind](torch.tensor([[0, x], [float("nan"), 0]]))}

    assert [other for other in UNPLAIN if not pt.diff(make(kind, 1), make(other, 1))] == [kind]
    assert list(pt.diff(make(kind, 1), make(kind, 2)).changed) == ["t"]


def temperature_run(value):
    net, alpha = model(0), nn.Parameter(torch.tensor([value]))
    return {"net": net, "alpha": alpha, "opt": torch.optim.Adam([alpha, *net.parameters()], 0.1)}


@pytest.mark.parametrize("to", [None, "numpy"])
def test_a_tensor_that_the_templates_optimizer_trains_is_loaded_in_place(saved, to):
    def step(run):
        run["opt"].zero_grad()
        run["alpha"].square().sum().backward()
        run["opt"].step()
        return run["alpha"].item()

    step(first := temperature_run(2.0))
    like = temperature_run(0.0)
    resumed = pt.restore(saved(first), like, to=to)
    assert resumed["alpha"] is like["alpha"]
    assert step(resumed) == step(first)


def test_a_tensor_is_left_alone_without_its_optimizer_or_if_the_restore_fails(saved):
    path, like = saved(temperature_run(2.0)), temperature_run(0.0)
    assert pt.restore(path, {"alpha": like["alpha"]}, where="alpha")["alpha"].item() == 2
    with pytest.raises(pt.MismatchError):
        pt.restore(path, like | {"extra": 1})
    assert like["alpha"].item() == 0


def test_an_optimizer_whose_named_parameters_changed_places_is_refused(saved):
    named = [(name, nn.Parameter(torch.ones(2))) for name in "ab"]
    path = saved(torch.optim.Adam(named))
    with pytest.raises(pt.MismatchError, match="saved 'a' where the template has 'b'"):
        pt.restore(path, torch.optim.Adam(named[::-1]), strict=False)
    wrapped = torch.optim.Adam([(f"module.{name}", x) for name, x in named])
    assert pt.restore(path, wrapped) is wrapped


def test_a_new_optimizers_state_dict_is_answered_without_leaving_its_state_out(saved):
    net = model(0)
    path = saved({"opt": trained(net)})
    with pytest.raises(pt.MismatchError, match=r"empty at opt/state.*the optimizer itself"):
        pt.restore(path, {"opt": torch.optim.AdamW(net.parameters()).state_dict()})


def test_an_uncalled_method_or_a_generator_does_not_pass_for_the_weights(tmp_path):
    net = model(0)
    with pytest.raises(pt.CheckpointError, match=r"'model': it is the method state_dict"):
        pt.save({"model": net.state_dict}, tmp_path / "m.h5")
    mapping = functools.partial(pt.map, abs)
    for use in (pt.check, pt.stats, pt.show, mapping, lambda x: pt.save(x, tmp_path / "m.h5")):
        for slip in (net.state_dict, net.parameters()):
            with pytest.raises(pt.CheckpointError, match="Pass the model itself"):
                use(slip)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_trained_tensor_at_two_paths_is_one_parameter(saved, make, shape):
    one, w = make(torch.ones(shape)), make(torch.zeros(shape))
    like, run = {"a": w, "b": w, "opt": torch.optim.SGD([w])}, {"opt": torch.optim.SGD([one])}
    with pytest.raises(pt.MismatchError, match="saved values differ"):
        pt.restore(saved(run | {"a": one, "b": one.detach() + 1}), like)
    assert (w == 0).all()
    for tree in ({"a": one}, {"b": one}, {"a": one, "b": one}):
        w.data.zero_()
        found = pt.restore(saved(run | tree), like)
        assert found["a"] is w and found["b"] is w and (w == 1).all()
