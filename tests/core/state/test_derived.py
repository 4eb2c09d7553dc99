"""What holds of a source's arrays holds of the arrays that are derived from them."""

import json

import numpy as np
import pytest
from web import files_of

import pytree_nb as pt
from pytree_nb._display import show

WEIGHT = np.arange(1 << 16, dtype="f4").reshape(256, 256)
CODES = {"fc.weight": np.ones((256, 1024), "i1"), "fc.SCB": np.ones(256, "f4")}


def merged(source):
    factors = {"fc.lora_A.weight": np.ones((1, 256)), "fc.lora_B.weight": np.ones((256, 1))}
    pt.save(factors, "lora/adapter_model.safetensors")
    with open("lora/adapter_config.json", "w") as file:
        json.dump({"peft_type": "LORA", "r": 1, "lora_alpha": 1}, file)
    return pt.merge_lora(source, "lora")


def transposed(source):
    return pt.remap(source, pt.Rules("fc.weight => fc.weight | a b -> b a"))


DERIVATIONS = {
    "map": lambda source: pt.map(np.negative, source),
    "remap": transposed,
    "average": lambda source: pt.average([{"fc.weight": WEIGHT}, source]),
    "dequantize": pt.dequantize,
    "merge_lora": merged,
    "a chain": lambda source: pt.map(np.abs, pt.map(np.negative, transposed(source))),
}


@pytest.fixture(params=DERIVATIONS)
def case(request, tmp_path, monkeypatch):
    """A tree of 256 KiB, and a function that derives another from it."""
    monkeypatch.chdir(tmp_path)
    tree = CODES if request.param == "dequantize" else {"fc.weight": WEIGHT}
    return tree, DERIVATIONS[request.param]


def test_show_downloads_nothing_of_a_large_remote_source(case, site, tmp_path, monkeypatch):
    tree, derive = case
    monkeypatch.setattr(show, "MOST_DOWNLOAD", 100_000)
    pt.save(tree, "m.safetensors")
    site.files |= files_of(tmp_path / "m.safetensors")
    result = derive(pt.open(f"{site.url}/m.safetensors"))
    site.requests.clear()
    assert "they would download 25" in str(pt.show(result))
    pt.show(result, stats=False)
    assert not site.requests
    assert "would download" not in str(pt.show(result, stats=True))
    assert site.sent > 150_000


def test_a_record_shows_and_gives_no_values(case):
    tree, derive = case
    pt.Store("run").record(tree, 1)
    result = derive(pt.open("run/records"))
    assert "fc.weight" in str(pt.show(result))
    with pytest.raises(pt.CheckpointError, match="Only the statistics"):
        pt.restore(result)


@pytest.mark.parametrize(("suffix", "is_loose"), [("safetensors", True), ("h5", False)])
def test_the_types_of_keys_count_only_if_the_source_kept_them(case, suffix, is_loose):
    tree, derive = case
    pt.save(tree, f"m.{suffix}")
    leaf = derive(pt.open(f"m.{suffix}"))["fc.weight"]
    assert bool(pt.diff({"0": leaf}, {0: np.asarray(leaf)})) != is_loose


def test_a_transposed_record_keeps_its_statistics(tmp_path):
    pt.Store(tmp_path).record({"fc.weight": WEIGHT[:3]}, 1)
    found = pt.stats(transposed(pt.open(tmp_path / "records")))["fc.weight"]
    assert (found.shape, found.max) == ((256, 3), 767)


def test_the_download_counts_every_input_and_only_the_share_of_a_part(site, tmp_path, monkeypatch):
    monkeypatch.setattr(show, "MOST_DOWNLOAD", 0)
    pt.save({"w": WEIGHT}, tmp_path / "m.safetensors")
    site.files |= files_of(tmp_path / "m.safetensors")
    url = f"{site.url}/m.safetensors"
    assert "download 512.0 KiB" in str(pt.show(pt.average([url, url])))
    assert "download 1.0 KiB" in str(pt.show(pt.remap(url, pt.Rules("w => row{i}")), "row7"))
