import json
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import manyheads
from manyheads import train


@pytest.fixture(scope="module")
def induction():
    return train("induction")


@pytest.mark.slow
def test_two_layers_form_an_induction_head_as_the_in_context_score_jumps(induction):
    (run,) = induction.runs
    first, last = run.history[0], run.history[-1]
    assert first["induction"] < 0.1 and last["induction"] > 0.9
    assert abs(first["in_context"]) < 0.2 and last["in_context"] < -3.5
    assert abs(run.jump - run.in_context_jump) <= 20


@pytest.mark.slow
def test_one_layer_forms_none():
    (run,) = train("induction", layers=1).runs
    assert max(row["induction"] for row in run.history) < 0.2
    assert (run.jump, run.in_context_jump) == (None, None)


@pytest.mark.slow
def test_inspect_finds_the_circuit_in_the_saved_run(induction, cli):
    induction.save("run")
    heads = cli("inspect", "run", "--json").json["heads"]
    layers_with = {
        role: {h["id"][:2] for h in heads if role in h["roles"]} for role in ("previous_token", "induction")
    }
    assert layers_with == {"previous_token": {"L0"}, "induction": {"L1"}}
    best = max(head["scores"]["induction"] for head in heads)
    assert best == pytest.approx(induction.runs[0].history[-1]["induction"], abs=1e-5)


@pytest.mark.slow
def test_the_saved_run_copies_in_plain_transformers(induction, tmp_path):
    induction.save(tmp_path / "run")
    model, tokenizer = (
        auto.from_pretrained(tmp_path / "run") for auto in (AutoModelForCausalLM, AutoTokenizer)
    )
    generated = model.generate(**tokenizer("Quick brown Fx.Qu", return_tensors="pt"), max_new_tokens=13)
    assert tokenizer.decode(generated[0], skip_special_tokens=True) == "Quick brown Fx." * 2


@pytest.mark.slow
def test_a_notebook_shows_the_table_and_the_plot(induction):
    html = induction._repr_html_()
    assert f"<td>{induction.runs[0].jump}</td>" in html and 'src="data:image/png;base64,iVBOR' in html


def test_the_frame_and_the_plot_hold_the_history():
    training = train("lookup", shapes="1,4:1", steps=2)
    frame = training.to_frame()
    assert frame[["heads", "kv_heads", "step"]].values.tolist() == [
        [*shape, step] for shape in ((1, 1), (4, 1)) for step in (0, 1, 2)
    ]
    figure = training.plot()
    assert [label.get_text() for label in figure.legends[0].get_texts()] == ["1 head", "4 heads, 1 KV"]
    for axes, metric in zip(figure.axes, ("loss", "accuracy"), strict=True):
        assert metric in axes.get_ylabel()
        assert [value for line in axes.lines for value in line.get_ydata()] == frame[metric].tolist()


def test_text_is_read_in_the_given_encoding_with_a_note_on_what_went_unused(cli):
    rows = "text,source\n" + "".join(f"árvíztűrő tükörfúrógép {number},web\n" for number in range(40))
    Path("utf8.csv").write_text(rows, encoding="utf-8")
    Path("old.csv").write_text(rows, encoding="iso8859-2")
    arguments = "train", "--task", "text", "--steps", 1, "--context", 16, "--data"
    clean = cli(*arguments, "utf8.csv", "--json").json
    assert cli(*arguments, "old.csv", "--encoding", "iso8859-2", "--json").json["runs"] == clean["runs"]
    (note,) = clean["notes"]
    assert "source" in note and note in cli(*arguments, "utf8.csv").out
    with pytest.raises(manyheads.ManyheadsError, match="already tokenized"):
        train("text", data=[{"input_ids": [1, 2, 3]}])


def test_two_heads_learn_the_lookup():
    training = train("lookup", shapes=2, steps=700)
    (run,) = training.runs
    assert run.history[0]["accuracy"] < 0.02 and run.history[-1]["accuracy"] > 0.95
    facts = " ".join(f"{key}={value}" for key, value in zip("lkjihgfedcba", "0123456789AB", strict=True))
    logits = run.model(**training.tokenizer(f"{facts} aj? ja?", return_tensors="pt")).logits
    assert training.tokenizer.convert_ids_to_tokens(logits[0, -2:].argmax(-1).tolist()) == ["B2", "2B"]


def test_several_shapes_and_seeds_each_get_a_folder(cli):
    arguments = "--task", "lookup", "--shapes", "1, 4, 4:1", "--seed", 5, "--seeds", 2, "--steps", 2
    result = cli("train", *arguments, "-o", "out", "--json").json
    runs = result["runs"]
    assert [(run["heads"], run["kv_heads"], run["seed"]) for run in runs] == [
        (*shape, seed) for shape in ((1, 1), (4, 4), (4, 1)) for seed in (5, 6)
    ]
    assert runs[0]["parameters"] == runs[2]["parameters"] == runs[4]["parameters"] + 2 * 32 * 24
    assert [row["step"] for row in runs[0]["history"]] == [0, 1, 2]
    assert {"step", "loss", "induction", "in_context"} <= runs[0]["history"][0].keys()
    assert json.loads(Path("out/history.json").read_text()) == result
    assert Path("out/training.png").read_bytes().startswith(b"\x89PNG")
    assert runs[5]["folder"] == "heads4-kv1-seed6"
    assert manyheads.load("out/heads4-kv1-seed6").config.num_key_value_heads == 1
    assert len(cli("inspect", "out/heads4-kv1-seed6", "--tokens", 64, "--json").json["heads"]) == 4


def test_text_is_learned_and_scored_on_held_out_windows(cli):
    Path("a.txt").write_text("".join(f"Zeile {number}: grüße\n" for number in range(2000)), encoding="utf-8")
    outcome = cli("train", "--task", "text", "--data", "a.txt", "--steps", 20, "--context", 32, "-o", "out")
    assert outcome.status == 0 and "manyheads inspect out" in outcome.out
    history = json.loads(Path("out/history.json").read_text())["runs"][0]["history"]
    assert history[0]["loss"] == pytest.approx(math.log(258), abs=0.5) and history[-1]["loss"] < 2.5
    assert len(cli("inspect", "out", "--text", "東京 🙂", "--tokens", 64, "--json").json["heads"]) == 8


def test_the_table_gives_means_and_spreads_on_one_line_of_a_terminal(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = cli("train", "--shapes", "16:2", "--seeds", 2, "--steps", 1, "-o", "out").out.splitlines()
    first, second = (
        run["history"][-1]["loss"] for run in json.loads(Path("out/history.json").read_text())["runs"]
    )
    (row,) = [line.split() for line in lines if line.startswith("16:2")]
    assert row[3:5] == [f"{(first + second) / 2:.3f}", f"±{abs(first - second) / 2**0.5:.3f}"]
    assert (row[1], row[-1]) == ("4", "none")


def test_equal_seeds_give_equal_runs_and_the_callers_state_is_kept():
    state = torch.get_rng_state()
    first, second = train("lookup", steps=2, seeds=2).runs
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert train("lookup", steps=2, seed=1).runs == [second]
    assert first.history != second.history
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shapes 4,5", "use 4 or 8 heads, or --d-model 60 or 70"),
        ("--shapes 64", "use 32 heads, or --d-model 128"),
        ("--shapes 8:3", "use 2 or 4 KV heads"),
        ("--shapes 0", "heads must be a whole number"),
        ("--shapes 4:0", "kv_heads must be a whole number"),
        ("--shapes four", "such as 1,4,4:1"),
        ("--shapes ,", "is empty"),
        ("--d-model 63", "--d-model 56 or 64"),
        ("--d-model 1000000", "lower --d-model"),
        ("--layers 0", "--layers takes a whole number"),
        ("--steps 0", "--steps takes a whole number"),
        ("--task copy", "choose induction, lookup, text"),
        ("--task text", "--data FILE"),
        ("--data a.txt", "--task text"),
        ("--encoding cp1252", "--task text"),
        ("--task text --data missing.txt", "missing.txt"),
        ("--task text --data a.txt", "give more text"),
        ("--task text --data a.txt --context 4", "at least 8"),
        ("--task text --data a.txt --tokens 100", "less than one passage"),
        ("-o a.txt", "is a file"),
        ("-o . --overwrite", "did not write"),
    ],
)
def test_bad_input_is_refused_before_any_training(cli, monkeypatch, arguments, message):
    monkeypatch.setattr("manyheads.api.train.train_run", lambda *_: pytest.fail("it trained"))
    Path("a.txt").write_text("Too short.")
    assert message in cli("train", *arguments.split()).error


def test_an_earlier_run_is_replaced_only_on_request(cli):
    arguments = "train", "--task", "lookup", "--steps", 1, "-o", "out"
    assert cli(*arguments).status == 0
    assert "--overwrite" in cli(*arguments).error
    assert cli(*arguments, "--shapes", 2, "--overwrite").status == 0
    assert json.loads(Path("out/config.json").read_text())["num_attention_heads"] == 2
