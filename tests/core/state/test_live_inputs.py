"""A lazy result has the values that its inputs had when it was made, or refuses to be read."""

import functools
import pickle
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pytree_nb as pt
from pytree_nb.core._state import bound_function

CHANGED = "changed (since|after) it was made"


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pt.save({"fc.weight": np.ones((2, 3), "f4")}, "ones.h5")


def merged(live):
    factors = {"fc.lora_A.weight": np.ones((1, 3)), "fc.lora_B.weight": np.ones((2, 1))}
    pt.save(factors, "lora/adapter_model.safetensors", overwrite=True)
    with open("lora/adapter_config.json", "w") as file:
        file.write('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    return pt.merge_lora(live, "lora")


def dequantized(live):
    return pt.dequantize(
        {"fc.weight": np.full((6, 1), 127, "i1"), "fc.SCB": live["fc.weight"].ravel()}
    )


LAZY = {
    "map": lambda live: pt.map(np.add, pt.open("ones.h5"), live),
    "closure": lambda live: pt.map(lambda x: x + np.asarray(live["fc.weight"]), pt.open("ones.h5")),
    "remap": lambda live: pt.remap(live, pt.Rules("fc.weight => fc.weight | a b -> b a")),
    "average": lambda live: pt.average([live, "ones.h5"]),
    "dequantize": dequantized,
    "merge_lora": merged,
    "a chain": lambda live: pt.map(np.negative, pt.average([LAZY["average"](live), "ones.h5"])),
}


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("verb", LAZY)
def test_a_result_is_refused_while_a_live_input_differs(verb, library, tmp_path):
    live = {"fc.weight": library.ones((2, 3))}
    result = LAZY[verb](live)
    before = pt.restore(result, to="numpy")
    np.asarray(live["fc.weight"])[1, 2] = 5  # a write of which PyTorch keeps no count
    for use in (pt.restore, pt.stats, lambda x: x["fc.weight"][...], lambda x: pt.save(x, "b.h5")):
        with pytest.raises((ValueError, pt.CheckpointError), match=CHANGED):
            use(result)
    assert not (tmp_path / "b.h5").exists()
    np.asarray(live["fc.weight"])[1, 2] = 1
    assert not pt.diff(pt.restore(result, to="numpy"), before)


def test_a_mean_can_be_loaded_into_its_own_source_and_sent_to_a_worker():
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(3, 2, bias=False)})
    expected, mean = (model.fc.weight.detach() + 1) / 2, pt.average(["ones.h5", model])
    assert np.array_equal(pickle.loads(pickle.dumps(mean))["fc.weight"][...], expected)
    assert torch.equal(pt.restore(mean, model).fc.weight, expected)


def test_a_parameter_that_gets_other_data_is_noticed():
    weight = torch.nn.Parameter(torch.ones(2, 3))
    result = LAZY["remap"]({"fc.weight": weight})
    weight.data = weight.data.reshape(3, 2)
    with pytest.raises(ValueError, match=CHANGED):
        pt.restore(result)


def test_a_large_input_is_not_copied_and_a_slice_checks_only_its_blocks():
    live = {"w": np.ones((8, 1 << 20), "f4")}
    tracemalloc.start()
    rows = pt.remap(live, pt.Rules("w => row{i}"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < live["w"].nbytes / 4
    live["w"][7, 0] = 0
    assert rows["row0"][...].all()
    with pytest.raises(ValueError, match=CHANGED):
        rows["row7"][5]


@pytest.mark.parametrize("load", [np.array, np.asarray, lambda x: x[...], lambda x: x.T])
def test_writing_to_a_loaded_result_leaves_the_live_input_alone(load):
    live = {"fc.weight": np.ones((2, 3))}
    load(pt.map(lambda _, x: x, pt.open("ones.h5"), live)["fc.weight"])[:] = 0
    assert live["fc.weight"].all()


def test_numpys_copy_option_is_honoured():
    constant = np.ones(3)
    lazy = pt.map(lambda _: constant, pt.open("ones.h5"))["fc.weight"]
    assert not np.shares_memory(np.array(lazy), constant)
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(lazy, copy=False)


@pytest.mark.parametrize("name", ["astype", "copy", "max", "mean", "reshape", "sum", "tolist"])
def test_a_method_computes_nothing_until_it_is_called(name):
    calls, values = [], np.ones((2, 3), "f4")
    lazy = pt.map(lambda x: calls.append(1) or x, pt.open("ones.h5"))["fc.weight"]
    method, arguments = getattr(lazy, name), {"astype": ["f2"], "reshape": [6]}.get(name, [])
    assert not calls
    assert repr(method(*arguments)) == repr(getattr(values, name)(*arguments))
    assert len(calls) == 1


class Settings:
    rate, unused = 1, 0

    def scaled(self, x):
        return x * self.twice / 2

    @property
    def twice(self):
        return 2 * self.rate

    def __call__(self, x):
        return x * self.rate


FUNCTIONS = {
    "an attribute": lambda settings, rates: lambda x: x * settings.rate,
    "a method": lambda settings, rates: settings.scaled,
    "a method that is called": lambda settings, rates: lambda x: settings.scaled(x) + 0,
    "an object": lambda settings, rates: settings,
    "a default": lambda settings, rates: lambda x, own=rates: x * own[0],
    "a partial": lambda settings, rates: functools.partial(np.multiply, rates),
    "a nest": lambda settings, rates: functools.partial(
        lambda nest, x: x * nest["a"].rates[0], {"a": types.SimpleNamespace(rates=rates)}
    ),
}


@pytest.mark.parametrize("way", FUNCTIONS)
def test_a_change_in_what_the_function_reads_is_refused(way):
    settings, rates = Settings(), [1]
    result = pt.map(FUNCTIONS[way](settings, rates), pt.open("ones.h5"))
    settings.unused += 1
    assert result["fc.weight"][0, 0] == 1
    settings.rate = rates[0] = 2
    with pytest.raises(ValueError, match=CHANGED):
        pt.restore(result)


SETUP = """
import collections, dataclasses, functools, logging, types
import numpy as np, pandas as pd, torch, pytree_nb as pt
from omegaconf import OmegaConf

alpha = 0.0
config = types.ModuleType("config")
exec("def scale(x): return x * alpha", vars(config))
cfg, frame = OmegaConf.create({"a": 0.0, "b": "${a}"}), pd.DataFrame({"a": [0.0], "name": ["x"]})
table, rates, ordered = {"a": 0.0}, [0.0], collections.OrderedDict(a=0.0)
model, log = torch.nn.Sequential(torch.nn.LeakyReLU(0.0)), logging.getLogger("maps")

@dataclasses.dataclass
class Merger:
    a: float = 0.0
    calls: int = 0
    shared = 0.0
    def scale(self, x): return x * alpha
    def counted(self, x): self.calls += 1; return x * self.a
    def __rmul__(self, x): return x * alpha
    @staticmethod
    def static(x): return x * alpha
    @property
    def rate(self): return alpha
    __array_ufunc__ = None

merger, steps = Merger(), {"scale": lambda x: x * alpha}

def turn(value):
    global alpha
    alpha = config.alpha = cfg.a = frame.loc[0, "a"] = table["a"] = rates[0] = ordered["a"] = value
    merger.a = Merger.shared = model[0].negative_slope = value
"""
KEPT = ["x * alpha", "x * table['a']", "x * rates[-1]", "log.debug('') or x * alpha"]
REFUSED = [
    *("x * cfg.a", "x * cfg['b']", "x * frame.a[0]", "x * frame.loc[0, 'a']", "x * ordered['a']"),
    *("x * config.alpha", "config.scale(x)", "steps['scale'](x)", "x * merger", "x * merger.rate"),
    *("merger.scale(x)", "Merger().scale(x)", "merger.static(x)", "x * merger.shared"),
    *("merger.counted(x)", "x * getattr(merger, 'a')", "x * dataclasses.astuple(merger)[0]"),
    "-model(torch.tensor(-x)).numpy()",
]


@pytest.mark.parametrize("body", KEPT + REFUSED)
def test_a_map_made_in_a_loop_never_uses_the_values_of_a_later_turn(body):
    exec(SETUP, names := {"__name__": "__main__"})
    maps = []
    for value in (1.0, 2.0):
        names["turn"](value)
        maps.append(eval(f"pt.map(lambda x: {body}, pt.open('ones.h5'))", names)["fc.weight"])
        eval(f"(lambda x: {body.replace('counted', 'scale')})(np.ones(1))", names)  # fills caches
        assert maps[-1][0, 0] == value
    if body in KEPT:
        assert maps[0][0, 0] == 1
    else:
        with pytest.raises(ValueError, match=CHANGED):
            maps[0][0, 0]


def test_a_result_may_be_kept_in_what_its_function_reads():
    saved, table, results, settings = pt.open("ones.h5"), {"alpha": 2}, [], Settings()
    table["half"] = pt.map(lambda x: x * table["alpha"], saved)
    settings.half = pt.map(lambda x: x * settings.rate, saved)
    for _ in range(2):
        results.append(pt.map(lambda x: x * len(results), saved))
    found = [x["fc.weight"][0, 0] for x in (table["half"], settings.half, *results)]
    assert found == [2, 1, 0, 1]


def test_a_write_to_a_list_that_has_moved_on_is_not_lost_in_silence():
    log = []
    result = pt.map(lambda x: log.append(1) or x, pt.open("ones.h5"))
    log.append(0)
    with pytest.raises(ValueError, match="the contents of log changed"):
        pt.restore(result)


def test_a_pool_that_the_function_uses_may_do_other_work():
    with ThreadPoolExecutor(1) as pool:
        result = pt.map(lambda x: pool.submit(np.negative, x).result(), pt.open("ones.h5"))
        pool.submit(int).result()
        assert result["fc.weight"][0, 0] == -1


def test_a_function_may_read_the_store_that_its_result_is_saved_to():
    (store := pt.Store("run")).save(pt.open("ones.h5"), 1)
    store.save(pt.map(lambda x: x + store.open(1)["fc.weight"], pt.open("ones.h5")), 2)
    assert store.open(2)["fc.weight"][0, 0] == 2


def test_a_model_that_the_function_reads_may_not_be_trained_meanwhile(monkeypatch):
    monkeypatch.setattr(bound_function, "_BYTES_PER_CALL", 1)  # as if the model were large
    pt.save(model := torch.nn.Linear(3, 2), "model.h5")
    result = pt.map(
        lambda path, x: x + model.state_dict()[path].numpy(), pt.open("model.h5"), with_path=True
    )
    assert np.array_equal(result["bias"][...], 2 * model.bias.detach())
    model.weight.data += 1
    for _ in range(2):
        with pytest.raises(ValueError, match="the contents of model changed"):
            pt.restore(result)


def test_functions_may_share_a_log_a_total_and_a_generator():
    pt.save([np.ones(1 << 15) for _ in range(8)], "many.h5")
    log, total, generator = [], np.zeros(1), np.random.default_rng(0)

    def noisy(x):
        log.append(1)
        np.add(total, 1, out=total)
        return x + generator.random()

    for result in [pt.map(noisy, pt.open("many.h5")) for _ in range(2)]:
        pt.stats(result)
        log.clear()
        pt.restore(result)
        assert len(log) == 8
    assert total >= 32
