"""An optimizer's state follows its parameters' names, whatever order the layers were built in."""

import itertools

import pytest
import torch
from torch import nn

import pytree_nb as pt

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def build(names, parameters=nn.Module.parameters, kind=torch.optim.Adam):
    model = nn.ModuleDict({name: nn.Linear(3, 3) for name in names})
    return {"model": model, "opt": kind(parameters(model))}


def trained(names, *options):
    run = build(names, *options)
    for parameter in run["model"].parameters():
        parameter.grad = torch.randn_like(parameter)
    run["opt"].step(lambda: 0.0)
    return run


def moments(run):
    named = run["model"].named_parameters()
    return {name: run["opt"].state[x]["exp_avg"].tolist() for name, x in named}


def by_decay(model):
    return [
        {"params": [x.weight for x in model.values()], "weight_decay": 0.1},
        {"params": [x.bias for x in model.values()]},
    ]


@pytest.mark.parametrize("parameters", [nn.Module.parameters, nn.Module.named_parameters, by_decay])
def test_moments_follow_their_parameter_in_every_order(saved, parameters):
    old = trained("abc", parameters)
    for source, order in itertools.product([saved(old), old], itertools.permutations("abc")):
        new = build(order, parameters)
        names = [group.get("param_names") for group in new["opt"].param_groups]
        assert moments(pt.restore(source, new)) == moments(old)
        assert [group.get("param_names") for group in new["opt"].param_groups] == names


def test_names_are_renamed_with_the_weights(saved):
    old, new = trained("ab"), build("xy")
    pt.restore(saved(old), new, rename={"model/a": "model/y", "model/b": "model/x"})
    assert moments(new)["y.bias"] == moments(old)["a.bias"]


def test_names_follow_layers_that_were_saved_under_keys_of_their_own(saved):
    old, new = trained("ab"), build("ba")
    pt.restore(saved(old | {"model": dict(old["model"])}), new)
    assert moments(new) == moments(old)
    nameless = saved({"model": dict(old["model"]), "opt": old["opt"].state_dict()})
    with pytest.raises(pt.MismatchError, match="another order"):
        pt.restore(nameless, build("ba"))


def test_names_outlast_a_selection_a_copy_and_another_path_for_the_model(saved):
    old, new = trained("ab"), build("ba")
    path = saved(pt.open(saved(old, where="opt")))
    pt.restore(path, {"net": new["model"], "opt": new["opt"]}, where="opt")
    assert moments(new) == moments(old)


def test_a_state_dict_in_the_models_place_gives_the_names_too(saved):
    old = trained("ab")
    path = saved({"model": old["model"].state_dict(), "opt": old["opt"]})
    assert moments(pt.restore(path, build("ba"))) == moments(old)


def without_names(run):
    return {name: x.state_dict() for name, x in run.items()}


@pytest.mark.parametrize("parameters", [nn.Module.parameters, by_decay])
def test_a_file_without_names_is_refused_if_its_model_has_another_order(saved, parameters):
    old, new = trained("ab", parameters), build("ba", parameters)
    path = saved(without_names(old))
    assert moments(pt.restore(path, build("ab", parameters))) == moments(old)
    with pytest.raises(pt.MismatchError, match=r"another order than the template: model/a\.weight"):
        pt.restore(path, new, strict=False)
    assert not new["opt"].state


def test_both_ways_out_of_that_refusal_work(tmp_path):
    old, new = trained("ab"), build("ba")
    torch.save(without_names(old), path := tmp_path / "run.pt")
    with pytest.raises(pt.MismatchError, match="another order"):
        pt.restore(path, new)
    pt.restore(path, {"opt": new["opt"]}, where="opt")
    assert moments(new)["b.bias"] == moments(old)["a.bias"]
    new["opt"] = torch.optim.Adam([*new["model"].a.parameters(), *new["model"].b.parameters()])
    assert moments(pt.restore(path, new)) == moments(old)


@pytest.mark.parametrize("names", ["za", "az"])
def test_the_state_of_a_parameter_that_the_template_lacks_goes_to_no_other(saved, names):
    old, new = trained("ab"), build(names)
    with pytest.raises(pt.MismatchError, match=r"state/2/exp_avg: it belongs to model/b\.weight"):
        pt.restore(saved(old), new, where="opt")
    with pytest.warns(pt.PytreeWarning, match="restored in part"):
        pt.restore(saved(old), new, strict=False)
    assert set(new["opt"].state) == set(new["model"].a.parameters())
    assert new["opt"].state[new["model"].a.bias]["exp_avg"].tolist() == moments(old)["a.bias"]


@pytest.mark.parametrize("start", [build, trained])
def test_the_remedy_for_a_renamed_layer_keeps_all_moments(saved, start):
    old, new = trained("ab"), start("az")
    with pytest.raises(pt.MismatchError) as error:
        pt.restore(saved(old), new)
    pt.restore(saved(old), new, **{x.option: x.value for x in error.value.remedies})
    assert list(moments(new).values()) == list(moments(old).values())


@pytest.mark.parametrize(
    "layout",
    [
        lambda run: {"run": run},
        lambda run: {"model": run["model"], "optimizer": run["opt"], "n": 1},
    ],
)
def test_the_remedy_for_a_renamed_optimizer_keeps_all_moments(saved, layout):
    path, new = saved(layout(old := trained("ab"))), build("ab")
    with pytest.raises(pt.MismatchError) as error:
        pt.restore(path, new)
    pt.restore(path, new, **{x.option: x.value for x in error.value.remedies})
    assert moments(new) == moments(old)


def by_layer(model):
    return [{"params": x.parameters()} for x in model.values()]


def first_layer(model):
    return next(iter(model.values())).parameters()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([by_layer], "'model/a.weight' was saved in group 0, and the template has it in group 1"),
        ([first_layer], "it trained model/a.weight, model/a.bias, and the template's optimizer"),
        ([nn.Module.parameters, torch.optim.LBFGS], "LBFGS keeps them in one vector"),
    ],
)
def test_state_that_cannot_follow_its_parameters_is_refused(saved, options, message):
    old, new = trained("ab", *options), build("ba", *options)
    path = saved(old)
    with pytest.raises(pt.MismatchError, match=message):
        pt.restore(path, new, strict=False)
    assert not pt.diff(pt.restore(path, new, where="model")["model"], old["model"])


def test_show_names_the_parameter_of_each_state(saved):
    run = trained("a")
    for source in (run, saved(run)):
        lines = repr(pt.show(source, "opt/state")).splitlines()
        rows = [line.split()[1:3] for line in lines if "model/" in line]
        assert rows == [["0", "(model/a.weight)"], ["1", "(model/a.bias)"]]


def test_the_order_of_several_models_in_a_template_raises_no_doubt(saved):
    run = trained("ab")
    like = {"b": run["model"]["b"], "a": run["model"]["a"], "opt": run["opt"]}
    path, before = saved({name: like[name].state_dict() for name in sorted(like)}), moments(run)
    pt.restore(path, like)
    assert moments(run) == before
