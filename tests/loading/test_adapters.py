import json

import peft
import pytest
import torch
import transformers

import manyheads

from support.tiny import tiny_folder, tiny_inputs, tiny_tokenizer


def adapted(model, folder, **settings):
    wrapped = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings)).eval()
    wrapped.save_pretrained(folder)
    return wrapped


@pytest.fixture
def base(tmp_path):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_folder(tmp_path / "base", "llama"))


def test_an_adapter_is_merged_into_its_base_and_an_edit_of_it_stands_alone(cli, base, tmp_path):
    wrapped, inputs = adapted(base, tmp_path / "lora", task_type="CAUSAL_LM"), tiny_inputs(base)
    flags = "--remove-heads", "L0H1", "--fit", "none", "--context", 16
    assert "merged into" in " ".join(cli("prune", "lora", *flags, "-o", "out", "--json").json["notes"])
    assert not list((tmp_path / "out").glob("adapter*"))
    with manyheads.mask(wrapped, ["L0H1"]):
        torch.testing.assert_close(
            manyheads.load(tmp_path / "out")(**inputs).logits, wrapped(**inputs).logits, atol=1e-4, rtol=0
        )


def test_an_adapter_brings_its_own_task_head(tmp_path):
    folder = tiny_folder(tmp_path / "base", "roberta")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    wrapped, inputs = adapted(model, tmp_path / "lora", task_type="SEQ_CLS"), tiny_inputs(model)
    with pytest.warns(UserWarning):
        merged = manyheads.load(tmp_path / "lora")
    torch.testing.assert_close(merged(**inputs).logits, wrapped(**inputs).logits, atol=1e-4, rtol=0)
    assert manyheads.rank(tmp_path / "lora", tokens=64).heads[0].importance > 0


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_brings_its_added_tokens(base, tmp_path):
    tokenizer = tiny_tokenizer("llama")
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(tmp_path / "lora")
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    wrapped, inputs = adapted(base, tmp_path / "lora"), tiny_inputs(base)
    edited = manyheads.prune(tmp_path / "lora", remove_heads="L0H1", fit="none", context=16)
    assert len(edited.tokenizer) == len(tokenizer)
    with manyheads.mask(wrapped, ["L0H1"]):
        torch.testing.assert_close(edited.model(**inputs).logits, wrapped(**inputs).logits, atol=1e-4, rtol=0)


def test_an_adapter_for_another_base_is_refused_and_the_advice_mends_it(cli, base, tmp_path):
    adapted(base, tmp_path / "lora", task_type="CAUSAL_LM")
    path = tmp_path / "lora/adapter_config.json"
    fields = json.loads(path.read_text())
    for layers in (1, 3):
        other = tiny_folder(tmp_path / f"other{layers}", "llama", num_hidden_layers=layers)
        path.write_text(json.dumps(fields | {"base_model_name_or_path": str(other)}))
        assert "set base_model_name_or_path" in cli("rank", "lora").error
    path.write_text(json.dumps(fields))
    assert cli("rank", "lora", "--tokens", 64).status == 0
