"""Restoring into modules that load in their own way, and taking back a load that fails."""

import copy
import signal
import warnings

import pytest
import torch
from torch import nn
from torch.ao import quantization

import pytree_nb as pt
from pytree_nb._namespace import undo

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|weight_norm|reduce_range|flat keys).*")


def assert_holds(module, expected):
    found = module.state_dict()
    assert list(found) == list(expected)
    for key, value in expected.items():
        assert torch.equal(found[key], value), key


def state_of(module):
    return copy.deepcopy(module.state_dict())


def layers(count=4):
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(count)))


def lazy():
    return nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())


def test_lazy_layers_take_their_shapes_and_their_optimizer_its_state(saved):
    old, new = lazy(), lazy()
    old(torch.randn(3, 5)).square().sum().backward()
    runs = [{"net": net, "opt": torch.optim.Adam(net.parameters())} for net in (old, new)]
    runs[0]["opt"].step()
    path = saved(runs[0])
    assert not pt.plan(path, runs[1]).mismatched
    pt.restore(path, runs[1])
    assert_holds(new, old.state_dict())
    moments = [run["opt"].state[run["net"][0].weight]["exp_avg"] for run in runs]
    assert torch.equal(*moments)


def test_a_lazy_layer_takes_another_dtype_only_with_cast(saved):
    path, new = saved(old := nn.Linear(5, 2).double()), nn.LazyLinear(2)
    with pytest.raises(pt.MismatchError, match="cast=True"):
        pt.restore(path, new)
    assert torch.equal(pt.restore(path, new, cast=True).weight, old.weight.float())


def observed():
    return nn.ModuleDict({"fc": nn.Linear(3, 3), "seen": quantization.PerChannelMinMaxObserver()})


@pytest.mark.parametrize("strict", [True, False])
def test_a_buffer_that_its_module_resizes_is_loaded(saved, strict):
    old, new = observed(), observed()
    old["seen"](torch.randn(4, 2))
    path = saved(old)
    assert "may accept 2 of these" in repr(pt.plan(path, new))
    assert new["seen"].min_val.shape == (0,)
    with warnings.catch_warnings(action="error"):
        pt.restore(path, new, strict=strict)
    assert_holds(new, old.state_dict())


def test_a_buffer_can_still_be_resized_after_it_was_shown_and_saved(saved):
    net = observed()
    pt.show(net), saved(net)
    net["seen"](torch.randn(4, 2))
    assert net["seen"].min_val.shape == (4,)


def test_a_key_that_a_later_hook_forgives_is_missing_all_the_same(saved):
    old, new = layers(1), layers(1)
    new.register_buffer("added", torch.zeros(1))
    new.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.remove("added"))
    with pytest.raises(pt.MismatchError, match=r"(?s)passed over added.*strict=False"):
        pt.restore(saved(old), new)
    with pytest.warns(UserWarning, match="passed over added"):
        assert_holds(pt.restore(saved(old), new, strict=False)[0], old[0].state_dict())


def normed():
    """A layer as PyTorch once saved it, and today's, whose hook renames the old keys."""
    old = nn.utils.weight_norm(nn.Linear(3, 3))
    new = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
    return nn.Sequential(old, nn.Linear(3, 3)), nn.Sequential(new, nn.Linear(3, 3))


@pytest.mark.parametrize("suffix", [".h5", ".safetensors"])
@pytest.mark.parametrize("strict", [True, False])
def test_keys_that_a_hook_renames_are_loaded(tmp_path, suffix, strict):
    (old, new), x = normed(), torch.randn(2, 3)
    pt.save({"net": old}, path := tmp_path / f"m{suffix}")
    with warnings.catch_warnings(action="error"):
        pt.restore(path, {"net": new}, strict=strict)
    assert torch.equal(new(x), old(x))


def test_a_renamed_key_is_cast_only_when_asked(saved):
    old, new = normed()
    old[0].weight_v.data = old[0].weight_v.data.double()
    path, before = saved(old), state_of(new)
    with pytest.raises(pt.MismatchError, match=r"0\.weight_v is saved as torch.float64.*cast=True"):
        pt.restore(path, new)
    assert_holds(new, before)
    pt.restore(path, new, cast=True)
    assert torch.equal(new[0].parametrizations.weight.original1, old[0].weight_v.float())


def test_a_renamed_key_is_not_cast_to_inf(saved):
    old, new = normed()
    old[0].weight_v.data = old[0].weight_v.data.double() + 1e300
    before = state_of(new)
    with pytest.raises(pt.MismatchError, match=r"0\.weight_v holds .* does not fit in float32"):
        pt.restore(saved(old), new, cast=True)
    assert_holds(new, before)


class Lenient(nn.Sequential):
    def load_state_dict(self, state):
        super().load_state_dict({k.replace("gamma", "weight"): x for k, x in state.items()}, False)


def test_an_override_may_rename_but_what_it_passes_over_is_still_an_error(saved):
    state, new = layers(1).state_dict(), Lenient(nn.Linear(3, 3))
    before = state_of(new)
    with pytest.raises(pt.MismatchError) as raised:
        pt.restore(saved({"0.gamma": state["0.weight"], "0.beta": state["0.bias"]}), new)
    assert (raised.value.plan.missing, raised.value.plan.unexpected) == (["0.bias"], ["0.beta"])
    assert_holds(new, before)
    pt.restore(saved({"0.gamma": state["0.weight"], "0.bias": state["0.bias"]}), new)
    assert_holds(new, state)


def test_a_shape_that_the_module_declines_is_an_error_or_keeps_the_templates_value(saved):
    state, new = layers(1).state_dict() | {"0.bias": torch.ones(7)}, Lenient(nn.Linear(3, 3))
    path, before = saved(state), state_of(new)
    with pytest.raises(pt.MismatchError, match=r"(?s)0\.bias: saved float32\[7\].*size mismatch"):
        pt.restore(path, new)
    assert_holds(new, before)
    with pytest.warns(UserWarning, match="restored in part"):
        pt.restore(path, new, strict=False)
    assert_holds(new, state | {"0.bias": before["0.bias"]})


class Tolerant(nn.Sequential):
    """It loads what fits, and also holds a layer that PyTorch does not know of."""

    def __init__(self, width=3):
        super().__init__(nn.Linear(3, width))
        self.hidden = [nn.Linear(3, 3)]

    def state_dict(self, **options):
        return super().state_dict(**options) | {"hidden": self.hidden[0].bias.detach()}

    def load_state_dict(self, state):
        own = self.state_dict()
        own |= {k: x for k, x in state.items() if k in own and x.shape == own[k].shape}
        self.hidden[0].bias.data.copy_(own.pop("hidden"))
        return super().load_state_dict(own)


def test_a_module_that_takes_anything_does_not_hide_that_nothing_fits(saved):
    new = Tolerant()
    before = state_of(new)
    for source in ({f"module.{k}": x for k, x in Tolerant().state_dict().items()}, Tolerant(4)):
        with pytest.raises(pt.MismatchError, match=r"0\.weight"):
            pt.restore(saved(source), new)
        assert_holds(new, before)


@pytest.mark.parametrize("change", [{"0.bias": None}, {"legacy": torch.ones(1)}])
def test_what_a_module_accepts_and_does_not_load_is_refused(saved, change):
    old = Tolerant()
    path = saved({k: x for k, x in (old.state_dict() | change).items() if x is not None})
    before, said = state_of(new := Tolerant()), f"Tolerant's own loading .* over {min(change)}"
    with pytest.raises(pt.MismatchError, match=said):
        pt.restore(path, new)
    assert_holds(new, before)
    with pytest.warns(UserWarning, match=said):
        assert torch.equal(pt.restore(path, new, strict=False)[0].weight, old[0].weight)


def test_a_renamed_key_does_not_land_outside_the_selection(saved):
    old, new = normed()
    before = state_of(new[0])
    with pytest.warns(UserWarning, match=r"over 0\.weight_g, 0\.weight_v"):
        pt.restore(saved(old), new, where=["!0.parametrizations", "!0.bias"], strict=False)
    assert_holds(new[0], before)


def test_a_loader_that_is_set_on_the_instance_is_called_as_it_is(saved):
    old, new = layers(), layers()
    new.load_state_dict = lambda state: nn.Module.load_state_dict(new, state)
    assert_holds(pt.restore(saved(old), new), old.state_dict())


def test_batch_norm_loads_a_file_from_before_it_counted_batches(saved):
    state = dict(nn.BatchNorm1d(2).state_dict()) | {"weight": torch.tensor([2.0, 3])}
    del state["num_batches_tracked"]
    assert pt.restore(saved(state), nn.BatchNorm1d(2)).weight.tolist() == [2, 3]


class Upgrading(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version") == 1:
            state[prefix + "weight"] = state[prefix + "weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_a_module_is_told_the_saved_version_of_what_comes_from_the_file(saved):
    old, new = layers(2), nn.Sequential(Upgrading(3, 3), Upgrading(3, 3))
    kept = new[1].weight.clone()
    pt.restore(saved({"net": old}), new, rename={"net/": ""}, where="0")
    assert torch.equal(new[0].weight, old[0].weight.T)
    assert torch.equal(new[1].weight, kept)


def test_a_saved_request_to_assign_does_not_replace_the_parameters(saved):
    state, new = layers(1).state_dict(), nn.Sequential(Upgrading(3, 3))
    layers(1).load_state_dict(state, assign=True)  # PyTorch notes this in the state dict
    parameter = new[0].weight
    assert pt.restore(saved(state), new)[0].weight is parameter


def quantized(config):
    return quantization.quantize_dynamic(layers(2), {nn.Linear: config})


@pytest.mark.parametrize(
    "config", [quantization.default_dynamic_qconfig, quantization.per_channel_dynamic_qconfig]
)
def test_a_dynamically_quantized_model_is_restored_exactly(saved, config):
    old, x = quantized(config), torch.randn(2, 3)
    path, by_itself = saved(old), quantized(config)
    by_itself.load_state_dict(pt.restore(path))
    for new in (by_itself, pt.restore(path, quantized(config)), pt.restore(old, quantized(config))):
        assert torch.equal(new(x), old(x))
    assert not pt.diff(path, old)
    assert pt.diff(path, quantized(config)).changed
    assert "codes" in repr(pt.show(path))


def test_a_quantized_tensor_is_its_parts_in_another_library(saved):
    path = saved(torch.quantize_per_tensor(torch.tensor([1.0, -2]), 0.5, 3, torch.qint8))
    parts = pt.restore(path, to="numpy")
    assert (parts["codes"].tolist(), parts["scale"], parts["zero_point"]) == ([5, -1], 0.5, 3)


def failing_at(module, error):
    def hook(*_):
        if error is signal.SIGINT:
            signal.raise_signal(error)
        else:
            raise error

    module.register_load_state_dict_pre_hook(hook)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt, signal.SIGINT])
@pytest.mark.parametrize("at", [0, 2])
def test_a_load_that_stops_half_way_is_taken_back(saved, error, at):
    path, new = saved(layers()), layers()
    before = state_of(new)
    failing_at(new[at], error)
    with pytest.raises((RuntimeError, KeyboardInterrupt)):
        pt.restore(path, new)
    assert_holds(new, before)


def test_a_handler_of_sigterm_never_sees_half_a_model(saved):
    old, new, seen = layers(), layers(), []
    path = saved([old, old])
    new.register_load_state_dict_post_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
    like = [new, layers()]
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(bool(pt.diff(path, like))))
    try:
        pt.restore(path, like)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [False]


class Counter(nn.Module):
    def __init__(self, seen):
        super().__init__()
        self.seen = [seen]

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen[:] = state


class Buffer:
    def __init__(self, value, error=None):
        self.rows, self.error = torch.full((2,), value), error

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows.copy_(state["rows"])
        if self.error and self.rows[0] == 1:
            raise self.error


def run(value, error=None):
    net, scale = nn.Sequential(nn.Linear(3, 3), Counter(value)), nn.Parameter(torch.tensor(value))
    optimizer = torch.optim.Adam([scale, *net.parameters()], lr=value)
    (scale * net[0](torch.randn(3))).sum().backward()
    optimizer.step()
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, int(value))
    return [net, scale, optimizer, schedule, Buffer(value, error)]


def test_a_failure_in_the_last_object_takes_back_all_the_others(saved):
    like = run(2.0, KeyboardInterrupt)
    before, path = pt.restore(saved(like)), saved(run(1.0))
    with pytest.raises(KeyboardInterrupt):
        pt.restore(path, like)
    assert not pt.diff(before, like)


def test_lazy_resized_and_meta_tensors_are_taken_back_too(saved):
    old = [nn.Linear(5, 2), observed(), nn.Linear(2, 2), Buffer(1.0)]
    old[1]["seen"](torch.randn(4, 2))
    new = [nn.LazyLinear(2), observed(), nn.Linear(2, 2, device="meta"), Buffer(2.0, OSError)]
    with pytest.raises(OSError):
        pt.restore(saved(old), new)
    assert new[0].has_uninitialized_params()
    assert new[0](torch.ones(7)).shape == (2,)
    assert new[1]["seen"].min_val.shape == (0,)
    assert new[2].weight.is_meta


def test_a_warning_that_is_set_to_raise_leaves_the_module_as_it_was(saved):
    path, new = saved(layers(2)), layers(3)
    before = state_of(new)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        pt.restore(path, new, strict=False)
    assert_holds(new, before)


def test_an_object_that_cannot_be_put_back_is_named_in_the_error(saved):
    like = Buffer(1.0, OSError("no room"))
    with pytest.raises(OSError) as raised:
        pt.restore(saved(Buffer(1.0)), like)
    assert "may be partly loaded" in raised.value.__notes__[0]


def test_undo_says_what_had_no_values_to_go_back_to(saved):
    old, new = (nn.Sequential(x, nn.Linear(2, 2)) for x in (nn.Linear(5, 2), nn.LazyLinear(2)))
    before = state_of(new[1])
    undo.load({}, None, [new], lambda: pt.restore(saved(old), new), "restore")
    assert "except for 0.weight, 0.bias, which had no values" in undo.undo()
    assert_holds(new[1], before)
