"""What every vision and speech family must do."""

from functools import partial

import pytest
import torch
import transformers
from torch.testing import assert_close

import manyheads
from manyheads.models.discovery import find_layers

from support.tiny_media import MEDIA_FAMILIES, media_data, media_inputs, media_model, media_processor

close = partial(assert_close, atol=2e-4, rtol=1e-3)
NOT_TEXT = [family for family in MEDIA_FAMILIES if family != "clip_text_model"]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def answer(model, family):
    return model(**media_inputs(family))[0]


def given(family, count=10):
    return {"tokenizer": media_processor(family), "data": media_data(family, count)}


def eager_patterns(family):
    output = media_model(family, "eager")(**media_inputs(family), output_attentions=True)
    if family == "clip":
        return {"vision": output.vision_model_output.attentions, "text": output.text_model_output.attentions}
    if family == "whisper":
        return {
            "enc": output.encoder_attentions,
            "dec": output.decoder_attentions,
            "cross": output.cross_attentions,
        }
    return {"": output.attentions}


@pytest.mark.parametrize("family", MEDIA_FAMILIES)
def test_captured_equals_eager(family):
    model, expected = media_model(family), eager_patterns(family)
    with manyheads.capture(model, sites=["pattern"]) as seen:
        answer(model, family)
    for layer in find_layers(model):
        for head in layer.heads:
            close(seen[str(head)].pattern, expected[layer.stack][layer.index][:, head.head])
        assert expected[layer.stack][layer.index].triu(1).any() != layer.causal


@pytest.mark.parametrize("family", MEDIA_FAMILIES)
def test_pruned_equals_masked_equals_patched_and_reloaded_equals_saved(family, tmp_path):
    model = media_model(family)
    lost = [[0, 1, 2, 3], [0, 1, 3], [2], [0, 1, 2, 3], [1], [0]]
    heads = [
        str(layer.heads[index])
        for layer, indices in zip(find_layers(model), lost, strict=False)
        for index in indices
    ]
    edited = manyheads.prune(model, remove_heads=heads, fit="none", tokenizer=media_processor(family))
    pruned = answer(edited.model, family)
    assert not torch.allclose(pruned, answer(model, family), atol=1e-3)
    with manyheads.mask(model, heads):
        close(pruned, answer(model, family))
    with manyheads.patch(model, dict.fromkeys(heads, torch.zeros_like)):
        close(pruned, answer(model, family))
    edited.save(tmp_path / "out")
    close(answer(manyheads.load(tmp_path / "out"), family), pruned)


@pytest.mark.parametrize("family", NOT_TEXT)
def test_fitting_repairs_and_the_saved_folder_is_compared_and_healed(family, tmp_path):
    model = media_model(family)
    heads = [str(layer.heads[0]) for layer in find_layers(model)]
    prune = partial(manyheads.prune, model, remove_heads=heads, **given(family), tokens=1024)
    sliced, fitted = prune(fit="none"), prune()
    assert fitted.after.divergence < sliced.after.divergence
    sliced.save(tmp_path / "out")
    data = {"data": media_data(family)}
    assert manyheads.compare(tmp_path / "out", sliced, **data).models[1].divergence < 1e-6
    healed = manyheads.heal(tmp_path / "out", teacher=model, steps=8, **given(family), tokens=1024)
    assert healed.after.divergence < healed.before.divergence


@pytest.mark.parametrize("family", NOT_TEXT)
def test_every_head_is_inspected_and_ranked_and_one_that_writes_nothing_goes_first(family):
    model = media_model(family)
    layer = find_layers(model)[1]
    layer.out.weight[:, : layer.d_head] = 0
    silent = str(layer.heads[0])
    census = manyheads.inspect(model, **given(family, 3))
    assert "idle" in census[silent].roles
    assert all(head.importance > 0 for head in census.heads if head.id != silent)
    for method in ("fisher", "ablation", "michel", "ov-norm"):
        assert manyheads.rank(model, method=method, **given(family, 3)).heads[-1].id == silent
    count = len(census.heads) - 1
    assert manyheads.prune(model, keep=count, fit="quick", tokens=1024, **given(family)).removed == [silent]


@pytest.mark.parametrize("family", ["vit", "whisper"])
def test_without_images_or_sound_the_error_says_what_to_give(family):
    model, processor = media_model(family), media_processor(family)
    for verb in (manyheads.inspect, manyheads.rank, partial(manyheads.prune, remove="25%")):
        with pytest.raises(manyheads.ManyheadsError, match=r"(images|sound).*--data"):
            verb(model, tokenizer=processor)
    with pytest.raises(manyheads.ManyheadsError, match="its whole processor"):
        manyheads.rank(model, tokenizer=media_processor("clip_text_model"), data=media_data(family))
    with pytest.raises(manyheads.ManyheadsError, match="is a string"):
        manyheads.rank(model, tokenizer=processor, data=["A sentence."])
    with pytest.raises(manyheads.ManyheadsError, match="--text is for models of text"):
        manyheads.inspect(model, text="A sentence.", **given(family))


@pytest.mark.parametrize("family", ["vit", "clip", "whisper"])
def test_verbs_for_text_refuse_by_name(family, tmp_path):
    model = media_model(family)
    prompts = [{"prompt": "It was in the", "corrupt": "It was of the", "answer": " a", "wrong": " the"}]
    calls = [
        partial(manyheads.circuits, **given(family)),
        partial(manyheads.examples, head=str(find_layers(model)[0].heads[0]), **given(family)),
        partial(manyheads.trace, prompts=prompts, tokenizer=media_processor(family)),
        partial(manyheads.window, cache="50%", **given(family)),
        partial(manyheads.export, output=tmp_path / "out.gguf", to="gguf", tokenizer=media_processor(family)),
    ]
    if family != "vit":
        calls.append(
            partial(manyheads.export, output=tmp_path / "out", to="onnx", tokenizer=media_processor(family))
        )
    for call in calls:
        with pytest.raises(manyheads.ManyheadsError, match=r"images|sound|encoder"):
            call(model)


def test_distance_is_measured_across_the_image_in_patches():
    model = media_model("vit")
    attention = find_layers(model)[0].attention
    attention.q_proj.weight.zero_()
    attention.q_proj.bias.zero_()
    places = [(row, column) for row in range(4) for column in range(4)]
    mean = sum(((a - c) ** 2 + (b - d) ** 2) ** 0.5 for a, b in places for c, d in places) / 16**2
    head = manyheads.inspect(model, **given("vit", 2))["L0H0"]
    assert head.scores["distance"] == pytest.approx(mean, rel=1e-4)
    assert "local" not in head.roles


def timestamps(model):
    features = media_inputs("whisper")["input_features"]
    return model.generate(features, return_token_timestamps=True, max_new_tokens=6)["token_timestamps"]


def test_word_timestamps_follow_their_heads_through_an_edit(tmp_path):
    model = media_model("whisper")
    heads = ["cross.L0H0", "cross.L0H1", "cross.L0H2", "cross.L0H3", "cross.L1H0"]
    manyheads.prune(model, remove_heads=heads, fit="none", tokenizer=media_processor("whisper")).save(
        tmp_path / "out"
    )
    pruned = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert pruned.generation_config.alignment_heads == [[1, 0], [1, 2]]
    assert pruned.config.model_type == "whisper"  # the speech pipeline looks for it
    with manyheads.mask(model, heads):
        expected = timestamps(model)
    assert expected.any()
    close(timestamps(pruned), expected)


def test_alignment_heads_are_spared_and_a_named_one_goes_with_a_warning():
    model = media_model("whisper")
    edited = manyheads.prune(model, keep=2, fit="none", tokens=400, **given("whisper"))
    assert {"cross.L1H1", "cross.L1H3"}.isdisjoint(edited.removed)
    named = manyheads.prune(
        model, remove_heads="cross.L1H1", fit="none", tokenizer=media_processor("whisper")
    )
    assert named.model.generation_config.alignment_heads == [[1, 2]]
    assert "cross.L1H1" in named.warnings[0]


def test_whispers_decoder_shares_keys_and_values():
    model = media_model("whisper")
    share = partial(manyheads.share, model, kv_heads=2, tokens=1024, **given("whisper"))
    fitted, averaged = share(fit="quick"), share(method="mean")
    assert [layer.kv_heads for layer in find_layers(fitted.model)] == [4, 4, 2, 2, 2, 2]
    assert fitted.after.divergence < averaged.after.divergence
    assert fitted.after.cross_cache_bytes_per_token * 2 == fitted.before.cross_cache_bytes_per_token
    assert fitted.before.word_error_rate == 0
    features = media_inputs("whisper")["input_features"]
    generate = partial(fitted.model.generate, features, max_new_tokens=6)
    assert torch.equal(generate(use_cache=True), generate(use_cache=False))


@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_a_vision_model_loses_heads_evenly_even_where_a_whole_layer_looks_free(family):
    model = media_model(family)
    layers = find_layers(model)
    layers[-1].out.weight *= 1e-4
    removed = manyheads.prune(model, remove="50%", fit="quick", **given(family)).removed
    lost = [sum(str(head) in removed for head in layer.heads) for layer in layers]
    assert lost == [len(layer.heads) // 2 for layer in layers]


@pytest.mark.parametrize(
    ("family", "flag", "other"), [("vit", "image", "audio"), ("whisper", "audio", "image")]
)
def test_the_page_shows_the_named_input_and_the_data_is_what_is_measured(family, flag, other):
    inspect = partial(manyheads.inspect, media_model(family), tokenizer=media_processor(family))
    *data, named = media_data(family, 3)
    both, alone = inspect(data=data, **{flag: named}), inspect(**{flag: named})
    as_data = inspect(data=[named], show_data=True)
    assert both.heads == inspect(data=data).heads
    assert alone.heads == as_data.heads
    [(_, expected)] = as_data._inspection.texts
    for census in (both, alone):
        [(_, maps)] = census._inspection.texts
        assert all((maps[layer] == expected[layer]).all() for layer in expected)
    with pytest.raises(manyheads.ManyheadsError, match=f"--{other} is for models of"):
        inspect(data=data, **{other: named})
