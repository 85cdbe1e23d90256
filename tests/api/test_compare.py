import manyheads

from support.tiny import tiny_folder, tiny_model, tiny_tokenizer


def test_compare_scores_causal_models_on_the_same_items(cli):
    tiny_folder("one", "llama")
    tiny_folder("other", "llama", seed=1)
    result = cli("compare", "one", "one", "other", "--tokens", 256, "--json").json
    first, same, other = result["models"]
    assert first["samples"] == same["samples"] != other["samples"]
    assert first["change_errors"] is None
    assert same["change_errors"]["facts"] == 0
    assert all(0 <= other[key] <= 1 for key in ("needles", "quoting", "facts"))
    assert result["warnings"] == []
    assert "too weak" in result["notes"][0]
    printed = cli("compare", "one", "other", "--tokens", 256).out
    assert "Needles at 160 tokens" in printed
    assert "Prompt" in printed


def test_a_model_with_a_shorter_context_is_scored_at_its_own():
    longer, shorter = tiny_model("llama"), tiny_model("llama", max_position_embeddings=96)
    comparison = manyheads.compare(
        longer, shorter, tokenizer=tiny_tokenizer("llama"), tokens=2048, context=64
    )
    assert [model.contexts["long"] for model in comparison.models] == [160, 96]
    assert comparison.models[1].change_errors is None
    assert "Quoting at 96 tokens" in comparison._repr_html_()


def test_an_encoder_has_no_abilities():
    model = tiny_model("bert")
    first, _ = manyheads.compare(model, model, tokenizer=tiny_tokenizer("bert"), tokens=128).models
    assert (first.needles, first.facts, first.samples) == (None, None, None)


def test_a_comparison_gives_a_row_and_a_bar_for_each_model():
    models = tiny_model("llama"), tiny_model("llama", num_key_value_heads=1)
    comparison = manyheads.compare(*models, tokenizer=tiny_tokenizer("llama"), tokens=64)
    assert comparison.to_frame()["kv_heads"].tolist() == [4, 2]
    [axes] = comparison.plot("kv_heads").axes
    assert [bar.get_width() for bar in axes.patches] == [4, 2]
