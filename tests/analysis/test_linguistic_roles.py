from collections import defaultdict
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GPT2Config, GPT2LMHeadModel

import manyheads
from manyheads.analysis.census import probe_roles
from manyheads.analysis.roles.bracket import bracket_role
from manyheads.analysis.roles.coreference import coreference_role
from manyheads.analysis.roles.evidence import RoleContext
from manyheads.analysis.roles.syntax import syntactic_role
from manyheads.data.probes.grammar import parsed_sentences, pronoun_pairs
from manyheads.data.probes.templates import bracket_probes, ioi_probes, successor_probes
from manyheads.files.text.treebank import read_treebank

from support.explained import reading, word_tokenizer
from support.tiny import tiny_model, tiny_tokenizer

WORDS = word_tokenizer()


def on_words(family="gpt2"):
    return reading(tiny_model(family, vocab_size=len(WORDS)), WORDS)


def syntax_of(tokenizing, sentences):
    context = RoleContext(tokenizing, 0, treebank=sentences)
    return syntactic_role(context), context.measured.syntax


def earners(findings):
    return {role for role, found in findings.items() if any(evidence.earned for evidence in found.values())}


def treebank(path, *sentences):
    lines = [
        "\t".join([number, form, "_", "_", "_", "_", head, relation, "_", "_"]) if line else ""
        for sentence in sentences
        for line in [*sentence.split(";"), ""]
        for number, form, head, relation in [line.split() or "____"]
    ]
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_syntax_equals_a_plain_loop_over_the_models_eager_maps(family):
    model, sentences = tiny_model(family, backend="eager"), parsed_sentences(12, Random(1))
    hits = defaultdict(list)
    with reading(model) as tokenizing:
        _, best = syntax_of(tokenizing, sentences)
        for sentence in sentences:
            encoded = tokenizing.encode(sentence.text)
            maps = torch.cat(model(torch.tensor([encoded.ids]), output_attentions=True).attentions).flatten(
                0, 1
            )
            pieces = [encoded.covering(*span) for span in sentence.spans]
            for word, (governor, relation) in enumerate(
                zip(sentence.governors, sentence.relations, strict=True)
            ):
                for way, source, partner in (
                    ("to_governor", word, governor),
                    ("to_dependent", governor, word),
                ):
                    if governor >= 0 and (family == "bert" or partner < source):
                        weights = torch.stack(
                            [maps[:, pieces[source]].mean(1)[:, each].sum(1) for each in pieces]
                        )
                        weights[source] = 0
                        hits[relation, way].append(weights.argmax(0) == partner)
    assert {"det", "obj", "nsubj", "amod"} <= set(best)
    for relation, score in best.items():
        accuracies = torch.stack(hits[relation, score.direction]).float().mean(0)
        assert score.count == len(hits[relation, score.direction])
        assert score.accuracy == pytest.approx(accuracies.max().item())
        assert score.accuracy == pytest.approx(accuracies[4 * score.head.layer + score.head.head].item())
    if family == "gpt2":
        assert (best["det"].direction, best["obj"].direction) == ("to_dependent", "to_governor")


@pytest.mark.parametrize("offset", [-4, -2, -1, 1, 2])
def test_a_fixed_offset_earns_no_linguistic_role(scripted, offset):
    def at_offset(ids, query):
        return min(max(query + offset, 0), len(ids) - 1)

    with on_words("bert") as tokenizing, scripted(tokenizing.hooked, at_offset):
        findings = probe_roles(tokenizing, 0)
    assert {"syntactic", "bracket", "coreference"} <= set(findings)
    assert earners(findings) <= {"previous_token", "next_token", "fixed_offset"}


def test_a_head_that_finds_each_objects_verb_is_syntactic(scripted):
    sentences = parsed_sentences(40, Random(0))
    with on_words() as tokenizing:
        parses = {tuple(tokenizing.encode(each.text).ids): each for each in sentences}

        def verb(ids, query):
            parse = parses[tuple(ids)]
            return parse.governors[query - 1] + 1 if query and parse.relations[query - 1] == "obj" else 0

        with scripted(tokenizing.hooked, verb):
            findings, best = syntax_of(tokenizing, sentences)
    assert (best["obj"].accuracy, best["obj"].count, best["det"].accuracy) == (1, 40, 0)
    assert best["obj"].baseline < 0.6
    assert earners(findings) == {"syntactic"}


def test_multiword_tokens_and_empty_nodes_keep_their_arcs(scripted, tmp_path):
    sentence = "1 Er 2 nsubj;2 geht 0 root;2.1 ging _ _;3-4 zum _ _;3 zu 5 case;4 dem 5 det;5 Bahnhof 2 obl"
    with reading(tiny_model("bert")) as tokenizing:
        station = tokenizing.encode("Er geht zum Bahnhof").covering(12, 19)
        zum = tokenizing.encode("Er geht zum Bahnhof").covering(8, 11)
        sentences = list(read_treebank(treebank(tmp_path / "de.conllu", sentence)))
        with scripted(tokenizing.hooked, lambda _, query: zum[0] if query in station else 0):
            findings, best = syntax_of(tokenizing, sentences)
    assert {relation: score.accuracy for relation, score in best.items()} == {
        "nsubj": 0,
        "case": 1,
        "det": 1,
        "obl": 0,
    }
    assert not earners(findings)


@pytest.mark.parametrize("counts_depth", [True, False])
def test_only_a_head_that_counts_depth_matches_brackets(scripted, counts_depth):
    def opening(ids, query):
        tokens, unclosed = WORDS.convert_ids_to_tokens(ids), [0]
        for index, token in enumerate(tokens[:query]):
            if token in "([":
                unclosed.append(index)
            elif token in ")]" and counts_depth:
                unclosed.pop()
        return unclosed[-1]

    with on_words() as tokenizing, scripted(tokenizing.hooked, opening):
        evidence = next(iter(bracket_role(RoleContext(tokenizing, 0))["bracket"].values()))
    assert (evidence.earned, evidence.score == 1) == (counts_depth, counts_depth)


def test_a_head_that_finds_antecedents_beats_the_nearer_candidate(scripted):
    examples = pronoun_pairs(24, Random(0))
    with reading(tiny_model("bert")) as tokenizing:
        encoded = [tokenizing.encode(each.text) for each in examples]
        right = {
            tuple(text.ids): text.covering(*each.right)[-1]
            for text, each in zip(encoded, examples, strict=True)
        }
        context = RoleContext(tokenizing, 0, coref=examples)
        with scripted(tokenizing.hooked, lambda ids, _: right[tuple(ids)]):
            findings = coreference_role(context)
    best = context.measured.coreference
    assert (best.accuracy, best.baseline, best.count, context.measured.notes) == (1, 0.5, 48, [])
    assert earners(findings) == {"coreference"}


def test_a_hand_built_successor_head_is_found():
    """Its keys pick the latest item of any series, and its values move each item one on."""
    with on_words() as tokenizing:
        series = {tuple(probe.series) for probe in successor_probes(tokenizing, 1, Random(0))}
    items = [token for each in series for token in each]
    config = GPT2Config(vocab_size=len(WORDS), n_embd=192, n_head=2, n_layer=1, n_inner=4, n_positions=64)
    model = GPT2LMHeadModel(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("ln_" in name and name.endswith("weight"))
        embeddings, attention = model.transformer.wte.weight, model.transformer.h[0].attn
        embeddings[:, 100], embeddings[:, 101] = 30, -30
        embeddings[items, range(len(items))] = 1
        model.transformer.wpe.weight[:, 102] = torch.arange(64) / 64
        attention.c_attn.bias[0] = 1000
        attention.c_attn.weight[: len(items), 192] = attention.c_attn.weight[102, 192] = 1
        attention.c_attn.weight[103, 192] = -len(items) - 1  # cancels LayerNorm's centring
        attention.c_attn.weight[:96, 384:480] = torch.eye(96)
        attention.c_proj.weight[:95, 1:96] = torch.eye(95)
    with reading(model, WORDS) as tokenizing:
        mover, other = probe_roles(tokenizing, 0)["successor"].values()
    assert (mover.score, mover.earned, other.earned) == (1, True, False)


@settings(max_examples=10)
@given(st.integers(0, 2**32 - 1))
def test_probes_are_labelled_truly_and_vary_in_distance(seed):
    with on_words() as tokenizing:
        names, nested = ioi_probes(tokenizing, 24, Random(seed)), bracket_probes(tokenizing, 4, Random(seed))
        series = successor_probes(tokenizing, 3, Random(seed))
    for probe in names:
        ids = probe.encoded.ids
        assert (ids.count(ids[probe.right]), ids.count(ids[probe.wrong])) == (1, 2)
    assert sum(probe.right < probe.wrong for probe in names) == 12
    for probe in nested:
        tokens = WORDS.convert_ids_to_tokens(probe.encoded.ids)
        for opening, closing in probe.pairs:
            inside = tokens[opening + 1 : closing]
            assert tokens[opening] + tokens[closing] in ("()", "[]")
            assert inside.count(tokens[opening]) == inside.count(tokens[closing])
    assert all(probe.encoded.ids[probe.latest] == probe.series[probe.due - 1] for probe in series)
    assert len({len(probe.encoded.ids) - probe.latest for probe in series}) > 2
    for example in pronoun_pairs(12, Random(seed)):
        assert example.text[slice(*example.pronoun)] in ("he", "she")


@pytest.mark.parametrize("seed", range(2))
def test_a_random_model_that_can_read_every_probe_earns_nothing(seed):
    torch.manual_seed(seed)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(WORDS), n_embd=192, n_head=24, n_layer=2, n_inner=8))
    with reading(model, WORDS) as tokenizing:
        findings = probe_roles(tokenizing, seed)
    assert {"name_mover", "negative_name_mover", "successor"} <= set(findings)
    assert not earners(findings)


def test_what_cannot_be_measured_is_noted():
    def notes(model):
        return " ".join(manyheads.inspect(model, tokenizer=tiny_tokenizer(), tokens=64).notes)

    cramped = notes(tiny_model("gpt2", max_position_embeddings=8))
    assert all(
        f"{part} was not measured" in cramped for part in ("Syntax", "Coreference", "Bracket matching")
    )
    assert "splits the names" in cramped
    assert "Circuits were not measured: circuits reads the weights, and olmo" in notes(tiny_model("olmo"))
    quantised = tiny_model("gpt2")
    quantised.config.quantization_config = {"quant_method": "gptq"}
    assert notes(quantised).count("are quantised") == 3


def test_the_users_files_reach_the_json_and_the_summary(cli, tmp_path):
    tiny_model("bert").save_pretrained("model")
    tiny_tokenizer("bert").save_pretrained("model")
    endless = ";".join(f"{word} word {word - 1} dep" for word in range(1, 200))
    treebank(tmp_path / "my.conllu", "1 Dogs 2 nsubj;2 bark 0 root", endless)
    header = "Text Pronoun Pronoun-offset A A-offset A-coref B B-offset B-coref".replace(" ", "\t")
    (tmp_path / "gap.tsv").write_text(
        f"{header}\nAnn met Bob and she left\tshe\t16\tAnn\t0\tTRUE\tBob\t8\tFALSE\n"
    )
    arguments = "inspect", "model", "--tokens", 64, "--treebank", "my.conllu", "--coref", "gap.tsv"
    result = cli(*arguments, "--json").json
    assert list(result["syntax"]) == ["nsubj"]
    assert result["syntax"]["nsubj"].items() >= {"accuracy": 1, "baseline": 1, "count": 1}.items()
    assert result["coreference"].items() >= {"baseline": 0, "count": 1}.items()
    assert "1 of the treebank's 2 sentences" in " ".join(result["notes"])
    assert all(word in cli(*arguments).out for word in ("nsubj", "nearer candidate"))
    treebank(tmp_path / "my.conllu", "1 Dogs 2 nsubj;2 bark x root")
    assert "my.conllu line" in cli(*arguments).error


@pytest.mark.hub
@pytest.mark.slow
def test_gpt2_has_its_published_heads_and_induction_circuit():
    census = manyheads.inspect("openai-community/gpt2", tokens=128)
    assert {"L5H1", "L5H5", "L6H9", "L7H2", "L7H10"} <= set(census.with_role("induction"))
    assert len(census.with_role("induction")) <= 20
    assert "L4H11" in census.with_role("previous_token")
    assert {"L0H5", "L3H0"} <= set(census.with_role("duplicate_token"))
    assert {"L9H9", "L9H6"} <= set(census.with_role("name_mover"))
    assert census.with_role("negative_name_mover")[0] == "L10H7"
    assert {"L5H1", "L5H5", "L6H9"} <= set(census.with_role("retrieval"))
    assert census["L4H11"].scores["reach"] < 8
    by_far_past = sorted(census.heads, key=lambda head: -head.scores["far_past"])
    assert sum("retrieval" in head.roles for head in by_far_past[:72]) > 0.7 * len(
        census.with_role("retrieval")
    )
    assert not any("idle" in head.roles for head in by_far_past[:20])
    assert census.with_role("successor") == ["L9H1"]
    confirmed = [(each.upstream, each.downstream) for each in census.induction_circuits if each.confirmed]
    assert ("L4H11", "L5H5") in confirmed


@pytest.mark.parametrize(
    ("stored", "dtype", "close"), [(torch.float64, "auto", 1e-4), (torch.bfloat16, "bf16", 0.1)]
)
def test_every_measure_works_in_other_dtypes(stored, dtype, close):
    model = tiny_model("gemma2", vocab_size=len(WORDS)).to(stored)
    prompts = [
        {"prompt": "When John and Mary", "answer": " to", "wrong": " the", "corrupt": "When Tom and Mary"}
    ]
    settings = {"tokenizer": WORDS, "tokens": 32, "rank": ["lrp", "michel", "solo"], "prompts": prompts}
    found, expected = (
        manyheads.inspect(model, dtype=each, **settings)["L1H0"].scores for each in (dtype, "fp32")
    )
    assert (
        set(found) == set(expected) >= {"syntactic", "successor", "name_mover", "ov_copying", "patch_effect"}
    )
    for name in ("bracket", "name_mover", "ov_copying", "direct_effect", "lrp"):
        assert found[name] == pytest.approx(expected[name], abs=close)
