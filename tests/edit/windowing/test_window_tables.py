import pytest
import torch
from transformers import AutoModelForCausalLM

from manyheads.data.probes.recall import RecallDocument
from manyheads.data.prose import built_in_prose
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.windowing.peers import quantised_cache
from manyheads.edit.windowing.settings import WindowSettings
from manyheads.edit.windowing.tables import fit_tables
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import open_model
from manyheads.models.windows import set_keeps
from manyheads.plan import Keep


@pytest.mark.hub
@torch.no_grad()
def test_three_bits_beat_an_ordinary_four_on_real_keys_under_rope(test_data):
    """Real keys have huge means that turn with the position. The tables are fitted on other, shorter text."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with open_model(name, None, LoadOptions(dtype="fp32")) as hooked:
        tokenizing = Tokenizing(hooked)
        prose = tokenizing.token_ids("".join(record.text for record in built_in_prose())[:3000])[:384]
        novel = (test_data / "data/books/pride_and_prejudice.txt").read_text("utf-8")
        ids = torch.tensor([tokenizing.token_ids(novel[30_000:34_000])[:512]])
        expected = stock(ids, logits_to_keep=128).logits[0].log_softmax(-1)

        def divergence():
            found = hooked.model(ids, logits_to_keep=128).logits[0].log_softmax(-1)
            return (expected.exp() * (expected - found)).sum(-1).mean().item()

        with quantised_cache(hooked, 4):
            ordinary = divergence()
        tables = fit_tables(hooked, [RecallDocument(prose, len(prose), [], [], [])], 512, WindowSettings())
        for layer in hooked.layers:
            set_keeps(layer, [Keep(32, (3, 3))] * layer.kv_heads, tables[layer])
        assert 1e-4 < divergence() < ordinary / 4
