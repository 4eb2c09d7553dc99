"""Extracted adapters, as peft loads and merges them; and the tokens and heads of a diff."""

import copy
import json
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import pytree_nb as pt

pytestmark = pytest.mark.slow
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 40}
FAMILIES = {
    "GPT2LMHeadModel": SMALL,
    "LlamaForCausalLM": SMALL | {"intermediate_size": 24, "num_key_value_heads": 2},
    "BertForMaskedLM": SMALL | {"intermediate_size": 24},
    "OPTForCausalLM": SMALL | {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "GPTNeoXForCausalLM": SMALL | {"intermediate_size": 24},
    "Phi3ForCausalLM": SMALL
    | {"intermediate_size": 24, "num_key_value_heads": 2, "pad_token_id": 0},
    "T5ForConditionalGeneration": {
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 24,
        "num_layers": 1,
        "num_heads": 4,
        "vocab_size": 40,
    },
    "MixtralForCausalLM": SMALL | {"intermediate_size": 24, "num_key_value_heads": 2},
}
TOKENS = torch.arange(2, 14).reshape(2, 6)


def built(name, **settings):
    import transformers

    torch.manual_seed(0)
    cls = getattr(transformers, name)
    return cls(cls.config_class(**FAMILIES.get(name, {}) | settings)).eval()


@torch.no_grad()
def changed(base, rank=2):
    tuned = copy.deepcopy(base)
    for x in tuned.parameters():
        rows, size = len(x), x[0].numel()
        x += (0.1 * torch.randn(rows, rank) @ torch.randn(rank, size)).reshape(x.shape)
    return tuned


def loaded(base, folder):
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing.*")
        return peft.PeftModel.from_pretrained(copy.deepcopy(base), folder).eval()


@torch.no_grad()
def logits(model):
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(input_ids=TOKENS, **more).logits


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_an_adapter_gives_back_a_fine_tune_of_its_rank(tmp_path, name, saved):
    sources = base, tuned = (base := built(name)), changed(base)
    if saved:
        sources = tmp_path / "base", tmp_path / "tuned"
        base.save_pretrained(sources[0]), tuned.save_pretrained(sources[1])
    rows = pt.extract_lora(*sources, tmp_path / "adapter", rank=2)
    assert all(x["captured"] == pytest.approx(1) for x in rows)
    assert sum(x["stored"] == "lora" for x in rows) >= 8
    adapted = loaded(base, tmp_path / "adapter")
    torch.testing.assert_close(logits(adapted), logits(tuned), atol=1e-4, rtol=1e-3)
    assert not pt.diff(adapted.merge_and_unload(), tuned, atol=1e-5)
    assert not pt.diff(pt.merge_lora(sources[0], tmp_path / "adapter"), sources[1], atol=1e-5)


class Plain(nn.Module):
    """Its layers' names end alike, and peft matches the ends of names."""

    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(40, 8), nn.Conv1d(8, 8, 3)
        self.fc, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)
        self.inner = nn.ModuleDict({"fc": nn.Linear(8, 8), "norm": nn.LayerNorm(8)})
        self.attention, self.gain = nn.MultiheadAttention(8, 2), nn.Parameter(torch.ones(8))

    def forward(self, tokens):
        x = self.norm(self.fc(self.conv(self.table(tokens).mT).mT))
        x = self.inner.norm(self.inner.fc(x)) * self.gain
        return self.attention(x, x, x)[0]


def test_any_module_gets_an_adapter_and_what_is_not_selected_stays_in_view(tmp_path):
    tuned = changed(base := Plain())
    rows = pt.extract_lora(base, tuned, tmp_path, rank=2, where="!inner")
    stored = {x["path"]: x["stored"] for x in rows}
    assert {k for k, x in stored.items() if x == "lora"} == {
        "table.weight",
        "conv.weight",
        "fc.weight",
    }
    assert rows[0]["path"] == "inner.fc.weight" and rows[0]["reason"] == "not selected"
    assert sum(x["share"] for x in rows) == pytest.approx(1) and "leaves out 4" in repr(rows)
    tuned.inner = base.inner
    torch.testing.assert_close(loaded(base, tmp_path)(TOKENS), tuned(TOKENS), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("rank", [3, 0.5, 0.9, 1.0, 99])
def test_the_captured_share_is_that_of_the_svd_and_of_the_merged_model(tmp_path, rank):
    tuned = changed(base := built("LlamaForCausalLM"), rank=12)
    rows = pt.extract_lora(base, tuned, tmp_path, rank=rank)
    olds, news = base.state_dict(), tuned.state_dict()
    merged = loaded(base, tmp_path).merge_and_unload().state_dict()
    for row in (x for x in rows if x["stored"] == "lora"):
        squares = torch.linalg.svdvals((news[name := row["path"]] - olds[name]).double()) ** 2
        shares = (squares.cumsum(0) / squares.sum()).numpy()
        least = int((shares < rank - 1e-9).sum()) + 1 if type(rank) is float else rank
        assert row["rank"] == min(least, len(shares))
        lost = (merged[name] - news[name]).square().sum() / squares.sum()
        assert [row["captured"], 1 - float(lost)] == pytest.approx(
            [shares[row["rank"] - 1]] * 2, abs=1e-5
        )


def test_a_new_head_and_a_grown_vocabulary_go_in_whole(tmp_path):
    base = built("BertForMaskedLM")
    base.save_pretrained(tmp_path / "base")
    tuned = changed(
        built("BertForSequenceClassification", **FAMILIES["BertForMaskedLM"]).from_pretrained(
            tmp_path / "base"
        )
    )
    tuned.resize_token_embeddings(44)
    rows = pt.extract_lora(tmp_path / "base", tuned, tmp_path / "adapter", rank=2)
    assert "44 rows" in repr(rows) and "load the base with these: vocab_size=44" in repr(rows)
    fresh = type(tuned).from_pretrained(tmp_path / "base")
    fresh.resize_token_embeddings(44)
    torch.testing.assert_close(
        logits(loaded(fresh, tmp_path / "adapter")), logits(tuned), atol=1e-4, rtol=1e-3
    )


def test_gpt2s_layers_are_told_from_a_bare_state_dict(tmp_path):
    tuned = changed(base := built("GPT2LMHeadModel"))
    rows = pt.extract_lora(base.state_dict(), tuned.state_dict(), tmp_path, rank=2)
    assert "told from their names" in repr(rows)
    torch.testing.assert_close(logits(loaded(base, tmp_path)), logits(tuned), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("base_ties", [False, True])
def test_a_head_that_only_one_of_the_two_ties_is_right(tmp_path, base_ties, saved):
    base, tuned = (
        built("LlamaForCausalLM", tie_word_embeddings=x) for x in (base_ties, not base_ties)
    )
    sources = base, tuned = base, changed(tuned)
    if saved:
        sources = tmp_path / "base", tmp_path / "tuned"
        base.save_pretrained(sources[0]), tuned.save_pretrained(sources[1])
    pt.extract_lora(*sources, tmp_path / "adapter", rank=16)
    adapted = loaded(base, tmp_path / "adapter")
    torch.testing.assert_close(logits(adapted), logits(tuned), atol=1e-4, rtol=1e-3)
    assert not pt.diff(adapted.merge_and_unload().state_dict(), tuned.state_dict(), atol=1e-5)
    assert not pt.diff(pt.merge_lora(base, tmp_path / "adapter"), tuned, "*.weight", atol=1e-5)


@pytest.mark.parametrize("held", ["compiled", "with compiled layers", "beside its optimizer"])
def test_a_fine_tune_is_found_within_what_holds_it(tmp_path, held):
    tuned = changed(base := built("LlamaForCausalLM"))
    expected, source = logits(tuned), torch.compile(tuned) if held == "compiled" else tuned
    if held == "with compiled layers":
        tuned.model.layers[0] = torch.compile(tuned.model.layers[0])
    elif held == "beside its optimizer":
        tuned(TOKENS).logits.sum().backward()
        (optimizer := torch.optim.Adam(tuned.parameters(), 0)).step()
        pt.save({"model": tuned, "optimizer": optimizer}, source := tmp_path / "step.h5")
    pt.extract_lora(base, source, tmp_path / "adapter", rank=2)
    torch.testing.assert_close(
        logits(loaded(base, tmp_path / "adapter")), expected, atol=1e-4, rtol=1e-3
    )


@torch.no_grad()
def test_layers_that_their_parents_look_into_get_no_lora(tmp_path):
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    base = nn.ModuleDict({"encoder": encoder, "fc": nn.Linear(8, 8)}).eval()
    pt.extract_lora(base, tuned := changed(base), tmp_path / "a", rank=2)
    x = torch.randn(2, 3, 8)
    torch.testing.assert_close(loaded(base, tmp_path / "a").encoder(x), tuned.encoder(x))

    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 4}
    tuned = changed(base := built("WhisperModel", **sizes))
    pt.extract_lora(base, tuned, tmp_path / "b", rank=2)
    x = torch.randn(1, 80, 8)
    outputs = (model.encoder(x)[0] for model in (loaded(base, tmp_path / "b"), tuned))
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-3)

    tuned = changed(
        base := built("MambaForCausalLM", hidden_size=16, num_hidden_layers=1, vocab_size=40)
    )
    pt.extract_lora(base, tuned, tmp_path / "c", rank=2)
    torch.testing.assert_close(
        logits(loaded(base, tmp_path / "c")), logits(tuned), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("settings", [{"layer_norm_eps": 0.1}, {"id2label": {0: "pos", 1: "neg"}}])
def test_a_fine_tune_with_other_settings_is_refused(tmp_path, settings):
    own = FAMILIES["BertForMaskedLM"] | {"id2label": {0: "neg", 1: "pos"}}
    base, tuned = (built("BertForSequenceClassification", **x) for x in (own, own | settings))
    with pytest.raises(ValueError, match=f"fine-tune has {next(iter(settings))}"):
        pt.extract_lora(base, tuned := changed(tuned), tmp_path, rank=2)
    with pytest.warns(pt.PytreeWarning, match="holds no settings"):
        pt.extract_lora(base, tuned, tmp_path, rank=2, strict=False)


def test_a_bare_weight_that_could_be_an_embedding_is_not_guessed_at(tmp_path):
    base = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 8))
    rows = pt.extract_lora(
        base.state_dict(), (tuned := changed(base)).state_dict(), tmp_path, rank=2
    )
    assert {x["path"]: x["stored"] for x in rows}["0.weight"] == "whole"
    torch.testing.assert_close(loaded(base, tmp_path)(TOKENS), tuned(TOKENS))


def test_a_head_beside_a_published_model_is_taken_or_named(tmp_path):
    base = nn.ModuleDict({"body": built("LlamaForCausalLM"), "reward": nn.Linear(16, 1)})
    pt.extract_lora(base, tuned := changed(base), tmp_path / "a", rank=2)
    assert not pt.diff(loaded(base, tmp_path / "a").merge_and_unload(), tuned, atol=1e-5)
    rows = pt.extract_lora(dict(base), dict(tuned), tmp_path / "b", rank=2)
    assert "leaves out reward.weight, reward.bias" in repr(rows)


def test_the_working_directory_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="holds the working directory"):
        pt.extract_lora(ZEROS, ONES, ".", rank=1)


def test_a_hidden_axis_that_is_longer_than_a_small_vocabulary_gets_no_tokens(tmp_path):
    tuned = changed(base := built("GPT2LMHeadModel", vocab_size=15))
    tuned.save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_bytes(b"\r\n".join(b"t%d" % i for i in range(15)))
    labels = [
        {x["label"] for x in pt.diff(base, tmp_path, "*wte*", axis=n).records()} for n in (0, 1)
    ]
    assert labels == [{f"t{i}" for i in range(15)}, {None}]


ZEROS, ONES = {"fc.weight": np.zeros((2, 3))}, {"fc.weight": np.ones((2, 3))}


@pytest.mark.parametrize(
    ("tuned", "rank", "words"),
    [
        (ONES, 0, "whole number above 0"),
        (ONES, 1.5, "whole number above 0"),
        (ZEROS, 1, "equals the base"),
        ({"other.weight": np.ones((2, 3))}, 1, "no weight of the same name"),
        ({"fc.weight": np.ones((2, 4))}, 1, r"is \[2, 3\] in the base"),
        ({"fc.weight": np.full((2, 3), np.inf)}, 1, "NaN or Inf"),
        (ONES | {"optimizer": {"state": {0: {"exp_avg": np.ones(2)}}}}, 1, "Pass the model alone"),
        ({"fc.lora_A.weight": np.ones((2, 3))}, 1, "has an adapter already"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(tmp_path, tuned, rank, words):
    with pytest.raises(pt.CheckpointError, match=words):
        pt.extract_lora(ZEROS, tuned, tmp_path / "adapter", rank=rank)
    assert not [*tmp_path.iterdir()]


def test_only_a_bare_adapter_is_replaced_and_only_on_request(tmp_path):
    pt.extract_lora(ZEROS, ONES, folder := tmp_path / "adapter", rank=1)
    with pytest.raises(FileExistsError, match="overwrite"):
        pt.extract_lora(ZEROS, ONES, folder, rank=2)
    pt.extract_lora(ZEROS, ONES, folder, rank=2, overwrite=True)
    assert json.loads((folder / "adapter_config.json").read_text())["r"] == 2
    (folder / "notes.txt").touch()
    with pytest.raises(FileExistsError, match="more than an adapter"):
        pt.extract_lora(ZEROS, ONES, folder, rank=1, overwrite=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_head_is_the_one_whose_attention_its_queries_change(name):
    """Scale each slice that a diff calls a head's queries, and see whose attention changes."""
    base = built(name, attn_implementation="eager")
    more = {"decoder_input_ids": TOKENS} if base.config.is_encoder_decoder else {}

    def attention(model):
        found = model(input_ids=TOKENS, output_attentions=True, **more)
        return found.get("attentions", found.get("encoder_attentions"))[0]

    rows = pt.diff(base, changed(base), heads=True).records()
    names = [k for k, x in base.named_parameters() if x.dim() == 2]
    row = min(
        (
            x
            for x in rows
            if x["label"] in ("head 2", "q head 2") and x["path"].split("[")[0] in names
        ),
        key=lambda x: ("q" not in x["label"] + x["path"], names.index(x["path"].split("[")[0])),
    )
    path, index = row["path"].rstrip("]").split("[")
    tuned = copy.deepcopy(base)
    weight = tuned.get_parameter(path).data
    (weight.T if "GPT2" in name else weight)[4 * int(index) :][:4] *= 50
    moved = (attention(tuned) != attention(base)).any(0).flatten(1).any(1)
    assert moved.tolist() == [False, False, True, False]
    assert [x["label"] for x in pt.diff(base, tuned, heads=True).records()] == [row["label"]]


@pytest.mark.parametrize("given", ["nothing", "a tokenizer", "a folder"])
def test_the_rows_of_an_embedding_are_its_tokens_and_those_of_positions_are_not(tmp_path, given):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({f"word{i}": i for i in range(37)}, "word0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tuned = copy.deepcopy(base := built("GPT2LMHeadModel"))
    tuned.transformer.wte.weight.data[[7, 39]] += torch.tensor([[2.0], [1.0]])
    tuned.transformer.wpe.weight.data[3] += 0.5
    tuned.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    labels = {"a tokenizer": tokenizer, "a folder": tmp_path}.get(given)
    found = pt.diff(base, tuned if labels else tmp_path, axis=0, labels=labels)
    assert [(x["path"].removeprefix("transformer."), x["label"]) for x in found.records()] == [
        ("wte.weight[7]", "word7"),
        ("wte.weight[39]", None),
        ("wpe.weight[3]", None),
    ]
