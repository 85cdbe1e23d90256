"""The manual's code and the examples run as written. Folders of tiny models stand in under the real models' names."""

import gzip
import io
import json
import re
import runpy
import shlex
import sys
from functools import partial
from pathlib import Path

import pytest
import soundfile
import transformers

import manyheads
from manyheads.cli.app import run

from support.tiny import prose, tiny_folder, tiny_inputs, tiny_model, tiny_tokenizer
from support.tiny_media import RATE, media_data, media_model, media_processor

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = re.compile(r"^```(sh|console|python)\n(.*?)^```", re.S | re.M)
TWELVE_BY_TWELVE = {"num_hidden_layers": 12, "num_attention_heads": 12, "hidden_size": 24}
CHAT_TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}"
SHORT_TEXT = {"tokens": 128, "context": 32}
# What each verb is given where the manual leaves it open.
LITTLE_WORK = dict.fromkeys(
    ("inspect", "rank", "circuits", "prune", "share", "compare", "examples"), SHORT_TEXT
) | {
    "window": {"tokens": 128, "context": 64},
    "heal": SHORT_TEXT | {"steps": 2},
    "train": {"steps": 1},
}
TREEBANK = "1\tShe\t_\t_\t_\t_\t2\tnsubj\t_\t_\n2\tsaw\t_\t_\t_\t_\t0\troot\t_\t_\n3\tit\t_\t_\t_\t_\t2\tobj\t_\t_\n\n"
COREF = (
    "Text\tPronoun\tPronoun-offset\tA\tA-offset\tA-coref\tB\tB-offset\tB-coref\n"
    "Ann met Bob and she left\tshe\t16\tAnn\t0\tTRUE\tBob\t8\tFALSE\n"
)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    home = tmp_path_factory.mktemp("stand-ins")
    tiny_folder(home / "openai-community/gpt2", "gpt2", **TWELVE_BY_TWELVE, max_position_embeddings=256)
    tiny_folder(home / "distilbert/distilgpt2", "gpt2")
    tiny_folder(home / "MODEL", "gpt2")
    tiny_folder(home / "EleutherAI/pythia-70m", "gpt_neox")
    tiny_folder(home / "google-bert/bert-base-uncased", "bert", **TWELVE_BY_TWELVE)
    classifier = home / "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tiny_folder(
        classifier, "distilbert", "ForSequenceClassification", id2label={0: "NEGATIVE", 1: "POSITIVE"}
    )
    chat = tiny_folder(home / "HuggingFaceTB/SmolLM2-135M-Instruct", "llama")
    (chat / "chat_template.jinja").write_text(CHAT_TEMPLATE)

    embedder = tiny_folder(home / "sentence-transformers/all-MiniLM-L12-v2", "bert", "Base")
    modules = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "1_Pooling"}]
    (embedder / "modules.json").write_text(json.dumps(modules))
    (embedder / "1_Pooling").mkdir()
    (embedder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "mean"}))
    (home / "scored-pairs.csv").write_text(
        "sentence1,sentence2,score\nA cat,A dog,3\nRain,A train,1\nNo,No,5\n"
    )
    for family, name in (("vit", "google/vit-base-patch16-224"), ("whisper", "openai/whisper-base")):
        media_model(family).save_pretrained(home / name)
        media_processor(family).save_pretrained(home / name)
    (home / "photos").mkdir()
    media_data("vit", 1)[0].save(home / "photos/first.jpg")
    (home / "recordings").mkdir()
    soundfile.write(home / "recordings/first.wav", media_data("whisper", 1)[0], RATE)

    (home / "notes").mkdir()
    for name in (
        "notes.txt",
        "more-notes.txt",
        "other-notes.txt",
        "book.txt",
        "sentences.txt",
        "notes/monday.md",
    ):
        (home / name).write_text("".join(prose()))
    rows = [
        f'"{text[:60].replace(chr(34), "")}";{("Positive", "Negative")[len(text) % 2]}' for text in prose()
    ]
    for name in ("reviews.csv", "other-reviews.csv"):
        (home / name).write_text("\r\n".join(["Review;Sentiment", *rows]), encoding="utf-8-sig")
    chats = "".join(json.dumps({"messages": [{"role": "user", "content": text}]}) + "\n" for text in prose())
    (home / "chats.jsonl").write_text(chats)
    (home / "chats.jsonl.gz").write_bytes(gzip.compress(chats.encode()))
    (home / "en_ewt-ud-dev.conllu").write_text(TREEBANK)
    (home / "gap-validation.tsv").write_text(COREF)
    return home


@pytest.fixture(autouse=True)
def little_work(stand_ins, tmp_path, monkeypatch):
    for path in stand_ins.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    for verb, defaults in LITTLE_WORK.items():
        monkeypatch.setattr(manyheads, verb, partial(getattr(manyheads, verb), **defaults))


def run_commands(script, monkeypatch):
    for name, content in re.findall(r"cat > (\S+) <<'END'\n(.*?)END", script, re.S):
        Path(name).write_text(content)
    pattern = r"^(?:\$ |cat (\S+) \| |accelerate launch .*-m )?manyheads (.*)"
    for piped, line in re.findall(pattern, script, re.M):
        if piped:
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(piped).read_bytes())))
        verb, *arguments = shlex.split(line, comments=True)
        little = [f"--{name}={value}" for name, value in LITTLE_WORK.get(verb, {}).items()]
        assert run([verb, *little, *arguments]) == 0, line


def readers_own_names():
    model = tiny_model("gpt2", **TWELVE_BY_TWELVE)
    ids = tiny_inputs(model)["input_ids"]
    return {
        "model": model,
        "tokenizer": tiny_tokenizer("bert"),
        "texts": prose(),
        "batch": {"input_ids": ids},
        "dataset": [{"input_ids": ids[0], "labels": ids[0]}],
        "args": transformers.TrainingArguments("trained", max_steps=1, report_to=[], use_cpu=True),
    }


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE.search(page.read_text())], ids=lambda page: page.name
)
def test_a_pages_code_runs(page, monkeypatch):
    names = readers_own_names()
    exec("import manyheads", names)
    for language, code in CODE.findall(page.read_text()):
        if language == "python":
            # A page may show the same job as a command and in Python.
            for folder in re.findall(r'save\("(.*?)"', code):
                if Path(folder).exists():
                    Path(folder).rename(f"earlier-{folder}")
            exec(compile(code, page.name, "exec"), names)
        else:
            run_commands(code, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize(
    ("script", "files", "printed"),
    [
        ("faster_classifier.py", ["reviews.csv", "other-reviews.csv"], "8 heads: accuracy"),
        ("smaller_cache.py", ["chats.jsonl"], "After: "),
    ],
)
def test_an_example_runs(script, files, printed, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, *files])
    runpy.run_path(str(ROOT / "examples" / script))
    assert printed in capsys.readouterr().out


def test_the_notebook_runs(capsys):
    names = {}
    for cell in json.loads((ROOT / "examples/find_heads.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert f"Without {' '.join(names['found'])}:" in capsys.readouterr().out
