import json
import runpy
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import manyheads
from manyheads import ManyheadsError

from support.hand_built import hand_built
from support.tiny import deep_model, tiny_folder, tiny_model, tiny_tokenizer
from support.tiny_media import media_model, media_processor

TEXT = "It was the best of all the days that"
CHAT = [{"role": "user", "content": "Who was it?"}]
TEMPLATE = (
    "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def model():
    return deep_model("llama").requires_grad_(False)


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tiny_tokenizer("llama")
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.fixture(scope="module")
def explained(model, tokenizer):
    return manyheads.explain(model, TEXT, tokenizer=tokenizer)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny_folder(tmp_path_factory.mktemp("explain") / "model", "llama")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def through_norm(norm, stream):
    return norm.weight / (stream.square().mean() + norm.variance_epsilon).sqrt()


def test_each_part_of_a_prediction_is_what_the_formula_gives(model, tokenizer, explained):
    ends = []
    with (
        model.model.norm.register_forward_pre_hook(lambda _, inputs: ends.append(inputs[0][0, -1])),
        manyheads.capture(model, ["L2H1", "MLP1"], ["pattern", "v"]) as seen,
    ):
        logits = model(**tokenizer(TEXT, return_tensors="pt")).logits[0, -1]
    unembedding = model.lm_head.weight[logits.argmax()] - model.lm_head.weight.mean(0)
    direction = unembedding * through_norm(model.model.norm, ends[0])
    W_O = model.model.layers[2].self_attn.o_proj.weight[:, 8:16].T
    expected = seen["L2H1"].pattern[0, -1] * (seen["L2H1"].v[0] @ W_O @ direction)
    parts = {(part.node, part.source): part.effect for part in explained.parts}
    assert explained.token_id == logits.argmax()
    assert [parts["L2H1", source] for source in range(len(expected))] == pytest.approx(
        expected.tolist(), abs=1e-5
    )
    assert parts["MLP1", None] == pytest.approx((seen["MLP1"].output[0, -1] @ direction).item(), abs=1e-5)


def test_each_part_of_a_score_is_what_the_formula_gives(model, tokenizer, explained):
    with manyheads.capture(model, ["L0H3", "MLP1", "L2"], "output") as seen:
        model(**tokenizer(TEXT, return_tensors="pt"))
    stream = seen["L2"].residual[0]
    normed = stream / (stream.square().mean(-1, keepdim=True) + 1e-6).sqrt()
    qk = manyheads.weights(model, folded=True)["L2H1"].qk(offset=4).full() / 8**0.5
    score = explained.why("2.1", 7, 3)
    query, key = (
        {part.node: part.effect for part in parts} for parts in (score.query_parts, score.key_parts)
    )
    scale = normed[:, 0] / stream[:, 0]
    assert query["MLP1"] == pytest.approx(
        (seen["MLP1"].output[0, 7] * scale[7] @ qk @ normed[3]).item(), abs=1e-4
    )
    assert key["L0H3"] == pytest.approx(
        (normed[7] @ qk @ seen["L0H3"].output[0, 3] * scale[3]).item(), abs=1e-4
    )
    assert not {"L2H0", "MLP2", "L3H0"} & {*query, *key}


def test_a_value_bias_counts_as_a_bias_in_a_score():
    """Moving it into the output's bias leaves the model as it was, so it must leave the parts as they were."""
    model, parts = deep_model("gpt2").requires_grad_(False), []
    for _ in range(2):
        score = manyheads.explain(model, TEXT, tokenizer=tiny_tokenizer(), head="L3H1")
        parts.append({part.node: part.effect for part in score.key_parts})
        for block in model.transformer.h:
            block.attn.c_proj.bias += block.attn.c_attn.bias[64:] @ block.attn.c_proj.weight
            block.attn.c_attn.bias[64:] = 0
    assert parts[0] == pytest.approx(parts[1], abs=1e-4)


@settings(max_examples=8)
@given(st.integers(0, 3), st.integers(0, 3), st.integers(2, 8), st.data())
def test_a_contrast_is_a_score_less_those_of_the_other_keys(explained, layer, head, query, data):
    key = data.draw(st.integers(1, query))
    scores = {each: explained.why(f"L{layer}H{head}", query, each) for each in range(1, query + 1)}
    score = scores.pop(key)
    expected = score.score - sum(other.score for other in scores.values()) / len(scores)
    totals = [sum(part.effect for part in parts) for parts in (score.query_contrast, score.key_contrast)]
    assert [score.contrast, *totals] == pytest.approx([expected] * 3, abs=1e-4)


def test_the_default_key_is_the_most_attended_but_for_the_first_token(model, tokenizer, explained):
    with manyheads.capture(model, sites="pattern") as seen:
        model(**tokenizer(TEXT, return_tensors="pt"))
    for head in ("L0H0", "L1H2", "L3H3"):
        assert explained.why(head).key == seen[head].pattern[0, -1, 1:].argmax() + 1
    assert explained.why("L0H0", 0).key == 0


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_each_generated_token_is_explained_as_generate_wrote_it(family):
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    own = model.generate(
        **tokenizer(TEXT, return_tensors="pt"),
        max_new_tokens=4,
        output_logits=True,
        return_dict_in_generate=True,
    )
    answer = manyheads.explain(model, TEXT, tokenizer=tokenizer, generate=4).answer
    assert [word.token_id for word in answer] == own.sequences[0, -4:].tolist()
    expected = [(logits.max() - logits.mean()).item() for logits in own.logits]
    assert [word.logit for word in answer] == pytest.approx(expected, abs=1e-4)


def test_a_masked_or_patched_head_is_explained_as_it_then_acts(model, tokenizer):
    with manyheads.mask(model, "L3H0"), manyheads.patch(model, {"L3H1": 2, "MLP0": 0}):
        changed = manyheads.explain(model, TEXT, tokenizer=tokenizer)
        logits = model(**tokenizer(TEXT, return_tensors="pt")).logits[0, -1]
    assert sum(part.effect for part in changed.parts) == pytest.approx(
        (logits.max() - logits.mean()).item(), abs=1e-4
    )
    assert (changed.by_node["L3H0"], changed.by_node["MLP0"]) == (0, 0)
    assert [part.source for part in changed.parts if part.node == "L3H1"] == [None]
    with (
        manyheads.patch(model, {"L2": 2}),
        pytest.raises(ManyheadsError, match="cannot follow a patch of a stream"),
    ):
        manyheads.explain(model, TEXT, tokenizer=tokenizer)


def test_a_model_that_does_more_than_its_row_says_is_refused(tokenizer):
    model = tiny_model("llama")
    model.model.layers[0].register_forward_hook(lambda _, __, output: 1.1 * output)
    with pytest.raises(ManyheadsError, match="the parts of the logit miss it"):
        manyheads.explain(model, TEXT, tokenizer=tokenizer)


def test_the_command_gives_json_and_a_summary_of_either_question(cli, folder):
    result = cli("explain", folder, "--text", TEXT, "--token", " she", "--no-bos", "--json").json
    assert (result["token"], "".join(result["tokens"]), result["answer"]) == (" she", TEXT, None)
    assert sum(part["effect"] for part in result["parts"]) == pytest.approx(result["logit"], abs=1e-4)
    assert all((part["source"] is None) == ("H" not in part["node"]) for part in result["parts"])
    result = cli("explain", folder, "--text", TEXT, "--head", "1.2", "--query", -2, "--key", 3, "--json").json
    assert (result["head"], result["query"], result["key"]) == ("L1H2", len(result["tokens"]) - 2, 3)
    assert sum(part["effect"] for part in result["key_parts"]) == pytest.approx(result["score"], abs=1e-4)
    assert "Did you mean ' she'?" in cli("explain", folder, "--text", TEXT, "--token", "she").out
    assert "Wrote the key" in cli("explain", folder, "--text", TEXT, "--head", "L1H2").out
    assert "Through all heads" in cli("explain", folder, "--text", TEXT).out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat.json", json.dumps(CHAT, indent=2)),
        ("chat.json", json.dumps({"messages": CHAT}, indent=2)),
        ("chat.jsonl", json.dumps({"conversations": [{"from": "human", "value": "Who was it?"}]}) + "\n"),
        ("chat.csv", "\ufeffrole,content\r\nuser,Who was it?\r\n"),
    ],
)
def test_a_chat_is_read_as_people_save_it(cli, folder, name, content):
    Path(name).write_text(content)
    result = cli("explain", folder, "--messages", name, "--generate", 2, "--json").json
    assert "".join(result["tokens"]).startswith("user: Who was it?\nassistant:")
    assert [word["position"] for word in result["answer"]] == [
        len(result["tokens"]) - 2,
        len(result["tokens"]) - 1,
    ]
    assert "is the input" in cli("explain", folder, "--messages", name, "-o", name).error


def test_the_frame_has_a_row_for_each_part(model, tokenizer, explained):
    frame = explained.to_frame()
    assert frame.effect.sum() == pytest.approx(explained.logit, abs=1e-4)
    assert set(frame[frame.source == 1].source_token) == {explained.tokens[1]}
    score = manyheads.explain(model, TEXT, tokenizer=tokenizer, head="L2H0")
    totals = score.to_frame().groupby("side")[["effect", "contrast"]].sum()
    assert totals.to_numpy().tolist() == [pytest.approx([score.score, score.contrast], abs=1e-4)] * 2


@pytest.mark.parametrize(
    ("family", "asked", "cause"),
    [
        ("llama", {"text": None}, "either a text"),
        ("llama", {"text": ""}, "not empty"),
        ("llama", {"text": "word " * 200}, "takes 1 to 160"),
        ("llama", {"generate": 160}, "with its answer"),
        ("llama", {"generate": 2, "token": " a"}, "leave one out"),
        ("llama", {"text": None, "messages": CHAT}, "no chat template"),
        ("llama", {"text": None, "messages": [{"messages": CHAT}] * 2}, "one chat at a time"),
        ("llama", {"key": 1}, "name the head"),
        ("llama", {"head": "L2H0"}, "L0H0 to L1H3"),
        ("llama", {"head": "L0H0", "query": 99}, "outside the text's"),
        ("llama", {"head": "L0H0", "query": 2, "key": 3}, "lies after it"),
        ("mistral", {"head": "L0H0", "key": 1}, "outside its window"),
        ("bert", {}, "put <mask> in the text"),
        ("bert", {"text": "a<mask>", "token": " she had"}, "a mask stands for one"),
        ("bert", {"generate": 2}, "writes no text"),
        ("cohere", {}, "not in the family table"),
    ],
)
def test_what_cannot_be_explained_is_refused_by_name(family, asked, cause):
    with pytest.raises(ManyheadsError, match=cause):
        manyheads.explain(tiny_model(family), tokenizer=tiny_tokenizer(family), **{"text": TEXT} | asked)


def test_the_page_names_no_folder_and_takes_only_this_models_roles(cli, folder, explained):
    assert "Open why.html" in cli("explain", folder, "--text", "It was", "--no-roles", "-o", "why.html").out
    assert str(folder.parent) not in Path("why.html").read_text(encoding="utf-8")
    census = manyheads.inspect(hand_built(), tokenizer=tiny_tokenizer(), tokens=256)
    roles = manyheads.explain(hand_built(), TEXT, tokenizer=tiny_tokenizer()).roles
    assert [head for head in roles if "induction" in roles[head]] == census.with_role("induction") == ["L1H0"]
    with pytest.raises(ManyheadsError, match="another model's heads"):
        explained.save("other.html", roles=census)


def test_a_model_without_a_vocabulary_has_scores_alone():
    classifier, tokenizer = tiny_model("bert", "ForSequenceClassification"), tiny_tokenizer("bert")
    score = manyheads.explain(classifier, TEXT, tokenizer=tokenizer, head="L1H0", query=0)
    assert sum(part.effect for part in score.key_parts) == pytest.approx(score.score, abs=1e-4)
    with pytest.raises(ManyheadsError, match="predicts no token"):
        manyheads.explain(classifier, TEXT, tokenizer=tokenizer)
    with pytest.raises(ManyheadsError, match="reads images"):
        manyheads.explain(media_model("vit"), TEXT, tokenizer=media_processor("vit"))


@pytest.mark.hub
def test_a_previous_token_head_wrote_the_key_of_gpt2s_induction_head():
    names = runpy.run_path(str(EXAMPLES / "induction_key.py"))
    explained, writer = names["explained"], names["writer"]
    assert next(part.node for part in explained.key_parts if "H" in part.node) == writer.head == "L4H11"
    assert (explained.tokens[writer.key], writer.query - writer.key) == (" Anna", 1)
    assert sum(part.effect for part in explained.key_parts) == pytest.approx(explained.score, abs=1e-3)


@pytest.mark.hub
def test_the_parts_add_up_on_gpt2_whose_logits_share_a_large_offset():
    explained = manyheads.explain(
        "openai-community/gpt2", "When John and Mary went out, John gave a drink to"
    )
    assert sum(part.effect for part in explained.parts) == pytest.approx(explained.logit, abs=1e-3)
    name_mover = next(part for part in explained.parts if part.node == "L9H9")
    assert explained.token == explained.source_token(name_mover) == " Mary"


@pytest.mark.hub
def test_retrieval_heads_carry_a_name_that_a_chat_model_recalls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The other roles, and following the heads down for the page, would take most of the time.
    monkeypatch.setattr("manyheads.analysis.explaining.roles.probe_roles", lambda *_, **__: {})
    monkeypatch.setattr("manyheads.report.explain_page.render._MOST_SCORES", 24)
    names = runpy.run_path(str(EXAMPLES / "recalled_name.py"))
    name, source = names["name"], names["source"]
    assert names["explained"].tokens.index(" Miranda") == source
    assert sum(part.effect for part in name.parts) == pytest.approx(name.logit, abs=1e-3)
    carriers = [part.node for part in name.parts if part.source == source][:2]
    assert all("retrieval" in names["explained"].roles[head] for head in carriers)


@pytest.mark.hub
def test_a_function_vector_makes_a_bare_prompt_work_in_generate(capsys):
    runpy.run_path(str(EXAMPLES / "function_vector.py"))
    _, without, with_it = capsys.readouterr().out.splitlines()
    capitals = "Berlin", "Bangkok", "Helsinki", "Beirut", "Kabul", "Edinburgh"
    assert not any(capital in without for capital in capitals)
    assert sum(capital in with_it for capital in capitals) >= 3
