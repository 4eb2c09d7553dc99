"""Restoring into the objects of transformers, peft and tensordict."""

import pytest
import torch
from tensordict import TensorDict

import pytree_nb as pt
from pytree_nb._namespace import undo


def batch(fill, **texts):
    return TensorDict({"x": torch.full((4, 2), fill), "sub": {"y": torch.ones(4), **texts}}, [4])


def test_a_tensordict_gets_its_saved_text_unless_that_is_left_out(saved):
    path = saved({"old": batch(1.0, note="saved")})
    found = pt.restore(path, batch(0.0, note="fresh"), rename={"old/": ""})
    assert (found["sub", "note"], found["x"].sum(), found.batch_size) == ("saved", 8, (4,))
    found = pt.restore(path, {"old": batch(0.0, note="fresh")}, where="old/x")["old"]
    assert (found["sub", "note"], found["x"].sum()) == ("fresh", 8)


@pytest.mark.parametrize("texts", [{}, {"other": "fresh"}])
def test_a_text_that_only_one_side_has_is_an_error(saved, texts):
    path, like = saved(batch(1.0, note="saved")), batch(0.0, **texts)
    with pytest.raises(pt.MismatchError, match=r"sub\.note"):
        pt.restore(path, like)
    assert like["x"].sum() == 0
    with pytest.warns(UserWarning, match=r"sub\.note"):
        assert pt.restore(path, like, strict=False)["x"].sum() == 8


@pytest.fixture(scope="module")
def four_bit(tmp_path_factory):
    import peft
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=4, **sizes)
    folders = [tmp_path_factory.mktemp("base") for _ in range(2)]
    for folder in folders:
        transformers.LlamaForCausalLM(config).save_pretrained(folder)

    def build(base=0):
        bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folders[base], quantization_config=bits, device_map="cpu", use_kernels=False
        )
        lora = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, lora)

    return build


def weights(model):
    return {name: x.tolist() for name, x in model.state_dict().items()}


@pytest.mark.slow
@pytest.mark.parametrize("where", ["*lora_*", lambda _, x: x.requires_grad, None])
def test_an_adapter_loads_into_a_4_bit_model_and_is_undone(saved, four_bit, where):
    old, new = four_bit(), four_bit()
    before, path = weights(new), saved(old, where=where)
    undo.load({}, None, [new], lambda: pt.restore(path, new, where=where), "restore")
    assert weights(new) == weights(old)
    undo.undo()
    assert weights(new) == before


@pytest.mark.slow
def test_4_bit_codes_are_not_loaded_without_their_scales(saved, four_bit):
    path, new = saved(four_bit(1)), four_bit()
    before = weights(new)
    with pytest.raises(pt.MismatchError, match=r"does not load .*absmax"):
        pt.restore(path, new)
    assert weights(new) == before
