import csv
import math

import pytest
import torch
from transformers import BertTokenizer

import manyheads
from manyheads import ManyheadsError
from manyheads.analysis.shown import prepare_texts
from manyheads.data.corpus import DataOptions, read_corpus

from support.explained import reading
from support.tiny import FAMILIES, prose, tiny_folder, tiny_inputs, tiny_model, tiny_tokenizer

TASK_HEADS = [
    ("bert", "ForSequenceClassification", {}),
    ("bert", "ForSequenceClassification", {"num_labels": 1}),
    ("bert", "ForSequenceClassification", {"num_labels": 3, "problem_type": "multi_label_classification"}),
    ("bert", "ForTokenClassification", {}),
    ("bert", "ForPreTraining", {}),
    ("bert", "ForNextSentencePrediction", {}),
    ("roberta", "ForMultipleChoice", {}),
    ("roberta", "ForCausalLM", {"is_decoder": True}),
    ("distilbert", "ForQuestionAnswering", {}),
    ("gpt2", "ForSequenceClassification", {"pad_token_id": None}),
    ("llama", "ForTokenClassification", {}),
    ("llama", "ForQuestionAnswering", {}),
    ("bart", "ForSequenceClassification", {}),
    ("bart", "ForQuestionAnswering", {}),
    ("bart", "ForCausalLM", {}),
    ("t5", "ForSequenceClassification", {}),
    ("t5", "ForTokenClassification", {}),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder(tmp_path_factory.mktemp("model"), "gpt2")


@pytest.mark.parametrize(
    ("family", "auto", "settings"), [(family, None, {}) for family in FAMILIES] + TASK_HEADS
)
def test_every_family_and_task_head_is_measured(cli, tmp_path, family, auto, settings):
    result = cli(
        "inspect", tiny_folder(tmp_path / "model", family, auto, **settings), "--tokens", 200, "--json"
    ).json
    assert result["format_version"] == 1
    for head in result["heads"]:
        assert 0 < head["importance"] < math.inf
        assert set(head["roles"]) <= set(head["chance"]) == set(head["thresholds"]) <= set(head["scores"])
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize("family", ["bert", "gpt2", "t5"])
def test_a_model_without_a_task_head_still_gets_roles(family):
    census = manyheads.inspect(tiny_model(family, "Base"), tokenizer=tiny_tokenizer(family), tokens=128)
    assert all(head.importance is None and "sink" in head.scores for head in census.heads)
    assert "no task head" in " ".join(census.notes)


def state_of(model):
    modules = list(model.modules())
    return (
        [
            (dict(each._forward_hooks), dict(each._forward_pre_hooks), each.training, "forward" in vars(each))
            for each in modules
        ],
        [each.config._attn_implementation for each in modules if hasattr(each, "config")],
        [(each.requires_grad, each.grad, each.dtype, each.data_ptr()) for each in model.parameters()],
    )


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("fail_at", [None, 1, 5, 9])
def test_the_users_model_is_left_as_it_was(family, fail_at):
    model = tiny_model(family).bfloat16()
    inputs = tiny_inputs(model)
    logits, calls = model(**inputs).logits, []

    def users_hook(*_):
        calls.append(1)
        if len(calls) == fail_at:
            raise KeyboardInterrupt

    model.train().get_input_embeddings().requires_grad_(False)
    next(
        module for name, module in model.named_modules() if name.endswith((".o", "o_proj"))
    ).register_forward_hook(users_hook)
    before, random_state = state_of(model), torch.get_rng_state()
    try:
        manyheads.inspect(model, tokenizer=tiny_tokenizer(family), tokens=128)
    except KeyboardInterrupt:
        assert len(calls) == fail_at
    else:
        assert fail_at is None
    assert state_of(model) == before
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(model.eval()(**inputs).logits, logits)


def test_equal_seeds_give_equal_results_also_under_inference_mode():
    model = tiny_model("bert")

    def measure(seed):
        return manyheads.inspect(model, tokenizer=tiny_tokenizer("bert"), tokens=128, seed=seed).to_dict()

    first = measure(0)
    with torch.inference_mode():
        assert measure(0) == first
    assert measure(1) != first


def test_half_precision_overflow_is_an_error():
    model = tiny_model("llama").half()
    model.model.layers[0].mlp.down_proj.weight.data.fill_(6e4)
    with pytest.raises(ManyheadsError, match=r"not finite.*fp32"):
        manyheads.inspect(model, tokenizer=tiny_tokenizer("llama"), dtype="fp16", tokens=128)


def test_the_users_data_replaces_the_prose(cli, folder, tmp_path):
    (tmp_path / "mine.txt").write_text(prose()[3])
    mine = cli("inspect", folder, "--data", "mine.txt", "--csv", "heads.csv", "--json").json
    assert mine["tokens"] == len(tiny_tokenizer()(prose()[3])["input_ids"])
    with (tmp_path / "heads.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(row["id"], float(row["sink"])) for row in rows] == [
        (head["id"], head["scores"]["sink"]) for head in mine["heads"]
    ]


def test_a_person_gets_a_short_summary(cli, folder):
    printed = cli("inspect", folder, "--tokens", 128, "-o", "page.html").out
    assert "8 heads" in printed
    assert "Induction" in printed
    assert "page.html" in printed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--text", ""], "--text is empty"),
        (["--text", " \n"], "--text is empty"),
        (["--text", "word " * 200], "limit of 160"),
        (["--text", "a", "--target", "b"], "not an encoder-decoder"),
        (["--context", "161"], "limit of 160"),
        (["--tokens", "3"], "at least 8"),
        (["--data", "absent.txt"], "absent.txt"),
        (["-o", "."], "folder"),
        (["--colour"], "--colour"),
    ],
)
def test_bad_input_gets_one_error_and_writes_nothing(cli, folder, tmp_path, arguments, cause):
    assert cause in cli("inspect", folder, *arguments).error
    assert not list(tmp_path.iterdir())


def test_the_pages_limits_hold_on_both_sides():
    def show(model, words):
        return manyheads.inspect(model, tokenizer=tiny_tokenizer(), text=" the" * words, tokens=64)

    with pytest.raises(ManyheadsError, match="2,049 tokens, past the page's limit of 2,048"):
        show(tiny_model("llama", max_position_embeddings=4096), 2048)
    many_heads = tiny_model(
        "llama", max_position_embeddings=4096, num_attention_heads=32, num_hidden_layers=3
    )
    assert len(show(many_heads, 9).heads) == 96
    with pytest.raises(ManyheadsError, match="maps of these texts"):
        show(many_heads, 2000)


def test_python_misuse_is_explained(folder):
    with pytest.raises(ManyheadsError, match="bare string"):
        manyheads.inspect(folder, data="some words")
    with pytest.raises(ManyheadsError, match="tokenizer="):
        manyheads.inspect(tiny_model("gpt2"))
    with pytest.raises(ManyheadsError, match="not Linear"):
        manyheads.inspect(torch.nn.Linear(1, 1))
    with pytest.raises(ManyheadsError, match="belongs to this model"):
        manyheads.inspect(tiny_model("gpt2", vocab_size=100), tokenizer=tiny_tokenizer())
    with pytest.raises(ManyheadsError, match="the roles are previous_token"):
        manyheads.inspect(folder, tokens=64).with_role("magic")


def bert_tokenizer():
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    return BertTokenizer(vocab={word: index for index, word in enumerate(words)})


@pytest.mark.parametrize("auto", ["ForMaskedLM", "ForSequenceClassification"])
def test_a_pair_typed_with_its_separator_in_the_data_has_two_segments(auto):
    with reading(tiny_model("bert", auto), bert_tokenizer()) as tokenizing:
        [example] = read_corpus(
            tokenizing.hooked, DataOptions(["a b [SEP] c"]), tokens=64, context=32
        ).examples
    assert example.type_ids == bert_tokenizer()("a b", "c")["token_type_ids"]


@pytest.mark.parametrize("text", ["a b [SEP] c", "[CLS] a b [SEP] c [SEP]"])
def test_a_pair_typed_with_its_separator_is_the_tokenizers_own_pair(text):
    tokenizer = bert_tokenizer()
    with reading(tiny_model("bert"), tokenizer) as tokenizing:
        pair, single = prepare_texts(tokenizing, [text, "a b [SEP]"], None)
    expected = tokenizer("a b", "c")
    assert (pair.example.ids, pair.example.type_ids) == (expected["input_ids"], expected["token_type_ids"])
    assert (single.example.ids, single.example.type_ids) == (tokenizer("a b")["input_ids"], None)


def test_each_decoder_position_says_what_it_predicts():
    with reading(tiny_model("t5")) as tokenizing:
        [shown] = prepare_texts(tokenizing, ["in"], [" the a"])
    assert shown.decoder_tokens == ["<pad>", " the", " a"]
    assert shown.predicted_tokens == [" the", " a", "</s>"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", "--data", "mine.csv", "--csv", "mine.csv"],
        ["inspect", "--prompts", "mine.csv", "-o", "mine.csv"],
        ["inspect", "--treebank", "mine.csv", "-o", "./mine.csv"],
        ["rank", "--curve", "--data", "mine.csv", "-o", "mine.csv"],
    ],
)
def test_no_output_may_be_an_input(cli, folder, tmp_path, arguments):
    (tmp_path / "mine.csv").write_text("text\nSome words\n")
    assert "would be lost" in cli(*arguments, folder).error
    assert (tmp_path / "mine.csv").read_text() == "text\nSome words\n"


def test_what_goes_unused_is_noted_and_saving_spares_the_inputs(tmp_path):
    path = tmp_path / "mine.csv"
    path.write_text("text,author\nSome words to read here,Ann\nSome more words to read,Bob\n")
    given = {"model": tiny_model("bert", "Base"), "tokenizer": tiny_tokenizer("bert"), "data": path}
    census = manyheads.inspect(**given, bos=False)
    for result in (census, manyheads.circuits(**given, bos=False)):
        assert all(
            word in " ".join(result.to_dict()["notes"]) for word in ("author", "--no-bos changes nothing")
        )
    assert "not used" in manyheads.rank(**given, method="ov-norm").to_dict()["notes"][0]
    with pytest.raises(ManyheadsError, match="would be lost"):
        census.save_csv(path)
