"""`medtrain compare` on copies of a stored run that have been given other settings and scores."""

import csv
import html
import json
import math
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt

from medtrain.errors import UserError
from medtrain.files import write_text
from medtrain.methods.paragraph import methods_of
from medtrain.methods.references import COMPONENTS, WORKS
from medtrain.report import tables
from medtrain.report.comparison import compare
from medtrain.report.page import write_report
from medtrain.report.paper import write_comparison
from medtrain.report.settings import group_by_setting
from medtrain.report.studies import read_studies
from medtrain.runs.folder import RunDir
from medtrain.scoring.metrics import Outcome, Score
from medtrain.scoring.table import cases_text

STORED = Path(__file__).parents[1] / "stored"
ODD = r"=[a](b) 50% $x_1$ & {\input{x}} | <b>#~^`*Müß 肝"


def make_run(folder, seed, gain=0.0, tolerance=1.0, cases=range(12), hd95=None, summary=None, **sections):
    """`gain` is added to the Dice of the first label only."""
    shutil.copytree(STORED / "format-2/run", folder, ignore=shutil.ignore_patterns("*.pt", "logs"))
    config = yaml.safe_load((folder / "config.yaml").read_text()) | {"seed": seed}
    for section, changes in sections.items():
        config[section] |= changes
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    stored = json.loads((folder / "summary.json").read_text())
    (folder / "summary.json").write_text(json.dumps(stored | (summary or {})))
    random, scores = np.random.default_rng([seed, round(1000 * gain)]), []
    for case in cases:
        for label in ("liver", ODD):
            dice = 0.5 + case / 50 + gain * (label == "liver") + random.normal(0, 0.005)
            distance = (hd95 or {}).get(case, 2.0 + case)
            known = {"surface_tolerance_mm": tolerance, "groups": {"site": "AB"[case % 2]}}
            scores.append(Score(f"c{case}", label, Outcome.FOUND, dice, distance, dice, 0.0, 5.0, 5.0, **known))
    write_text(folder / "cases.csv", cases_text(scores))
    return folder


def settings_of(*folders):
    return group_by_setting(read_studies(folders))


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    root = tmp_path_factory.mktemp("paper")
    runs = [make_run(root / f"plain-s{seed}", seed) for seed in range(3)]
    runs += [make_run(root / f"fast_seed{seed}", seed, 0.1, optimizer={"lr": 0.5}) for seed in (3, 4)]
    write_comparison(runs, root / "out")
    return runs, root / "out"


def test_seeds_are_grouped_and_only_the_label_that_differs_is_marked(paper):
    runs, out = paper
    rows = rows_of(out / "comparison.csv")
    assert list(rows[0]) == ["first", "second", "label", "metric", "difference", "low", "high", "p"]
    assert {(row["first"], row["second"]) for row in rows} == {("plain", "fast")}
    dice = {row["label"]: row for row in rows if row["metric"] == "dice"}
    assert {label: float(row["p"]) < 0.05 for label, row in dice.items()} == {
        "liver": True,
        f"'{ODD}": False,
        "mean": True,
    }
    assert float(dice["liver"]["low"]) < 0.1 < float(dice["liver"]["high"])
    means = {
        (r["setting"], r["group"]): r["mean"]
        for r in rows_of(out / "scores.csv")
        if (r["label"], r["metric"]) == ("liver", "dice")
    }
    assert float(means["fast", "B"]) == pytest.approx(0.72, abs=0.005)

    write_report(runs, out / "report.html", images=False)
    page = (out / "report.html").read_text()
    assert f"[{float(dice['liver']['low']):+.3f}, {float(dice['liver']['high']):+.3f}]" in page
    assert page.count('"forest clear"') == 4 and "Scores by group" in page and "<b>#" not in page
    assert "crossed random effects" in page and "repeated with 3 seeds" in (out / "methods.md").read_text()


def test_names_stay_text_in_the_table_and_the_figure(paper):
    out = paper[1]
    rendered = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render((out / "comparison.md").read_text())
    assert f"<td>{html.escape(ODD)}</td>" in rendered and "at 1 mm" in rendered
    assert any(text.startswith(ODD[:30]) for text in ElementTree.parse(out / "comparison.svg").getroot().itertext())
    assert (out / "comparison.pdf").read_bytes().startswith(b"%PDF") and (out / "comparison.tex").read_text().isascii()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_with_any_character_and_many_rows(paper, tmp_path):
    names = [chr(code) + "x" for code in (*range(0x250), 0x3B1, 0x3B2, 0x416, 0x809D, 0x1F600, 0xDC80)]
    odd = tables.latex([tables.Table(ODD, [ODD, "p"], [[name, name] for name in names], 1)])
    text = (paper[1] / "comparison.tex").read_text() + odd
    (tmp_path / "paper.tex").write_text("\\documentclass{article}\n\\begin{document}\n" + text + "\\end{document}\n")
    done = subprocess.run(["pdflatex", "-halt-on-error", "-draftmode", "paper.tex"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout[-1000:]


def test_only_its_own_files_are_replaced(paper, tmp_path):
    out = shutil.copytree(paper[1], tmp_path / "out")
    write_comparison(paper[0][:2], out)
    assert rows_of(out / "comparison.csv") == []
    (out / "methods.md").write_text("My own words.")
    before = {path: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(UserError, match=r"methods\.md is not as"):
        write_comparison(paper[0][:1], out)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_a_failed_seed_is_not_passed_over(paper, tmp_path):
    with pytest.raises(UserError, match="broken has no final scores"):
        write_comparison([*paper[0], make_run(tmp_path / "broken", 9, summary={"status": "failed"})], tmp_path / "out")


def test_what_makes_a_setting(tmp_path):
    budget = {"budget_settings": "same"}
    folders = [
        make_run(tmp_path / "a0", 0),
        make_run(tmp_path / "a1", 1, launch={"nproc": 4}, data={"root": "/moved"}),
        make_run(tmp_path / "copy", 0),
        make_run(tmp_path / "other-data", 2, summary={"data_fingerprint": "other"}),
        make_run(tmp_path / "other-cases", 3, cases=range(1, 12)),
        make_run(tmp_path / "other-tolerance", 4, tolerance=2.0),
        make_run(tmp_path / "same-seed", 0, gain=0.01),
        make_run(tmp_path / "timed0", 0, trainer={"max_steps": 100}, summary=budget),
        make_run(tmp_path / "timed1", 1, trainer={"max_steps": 107}, summary=budget),
    ]
    assert {setting.name: len(setting.studies) for setting in settings_of(*folders)} == {
        **{"a": 2, "timed": 2},
        **dict.fromkeys(["other-data", "other-cases", "other-tolerance", "same-seed"], 1),
    }


def test_evaluations_are_grouped_by_the_runs_that_made_their_masks(paper, tmp_path):
    for run in paper[0]:
        (tmp_path / run.name).mkdir()
        shutil.copy(run / "cases.csv", tmp_path / run.name)
        (tmp_path / run.name / "summary.json").write_text(json.dumps({"format": 1, "evaluation": {"runs": [str(run)]}}))
    fast, plain = settings_of(*sorted(tmp_path.iterdir()))
    assert (len(fast.studies), len(plain.studies)) == (2, 3)
    assert "scored on 12 cases of 12 subjects that it had not seen" in plain.methods(False).text


def test_other_tolerances_cases_and_infinite_distances(tmp_path):
    first = make_run(tmp_path / "first", 0, cases=range(4))
    second = make_run(tmp_path / "second", 0, 0.2, 2.0, range(1, 9), hd95={1: math.inf, 2: math.nan})
    comparison = compare(*settings_of(first, second))
    assert comparison.cases == ["c1", "c2", "c3"] and not comparison.is_tested
    assert not comparison.of("surface_dice") and "tolerances differ" in " ".join(comparison.notes)
    assert comparison.of("hd95_mm")[0].second == (10 + 5) / 2, "the infinite one counts as the worst that there is"


def test_scores_on_training_cases_are_not_compared(tmp_path):
    seen = make_run(tmp_path / "seen", 0, 0.2, summary={"cases_also_trained_on": 12})
    assert compare(*settings_of(make_run(tmp_path / "honest", 0), seen)) is None


@pytest.mark.parametrize(("release", "tolerance"), [("format-1", 1), ("format-2", 1), ("format-3", 6)])
def test_a_stored_run_gets_its_methods(release, tolerance):
    run = RunDir(STORED / release / "run")
    methods, summary = methods_of(run), run.read_summary()
    assert f"the Dice coefficient was {summary['dice']['mean']:.3f}" in methods.text
    assert f"for {summary['step']} steps" in methods.text and f"tolerance of {tolerance} mm" in methods.text
    cited = list(dict.fromkeys(map(int, re.findall(r"\[(\d+)]", methods.text))))
    assert cited == list(range(1, len(methods.references) + 1)) and "/" not in methods.text


def test_the_methods_cite_only_what_was_used(tmp_path):
    changes = {
        "model": {"_target_": "mine.UNet"},
        "optimizer": {"_target_": "torch.optim.Adam", "lr": 0.25},
        "loss": {"_target_": "monai.losses.FocalLoss"},
        "trainer": {"init_from": "/home/someone/run"},
    }
    methods = methods_of(RunDir(make_run(tmp_path / "run", 0, **changes)))
    assert methods.references == [WORKS[key] for key in ("monai", "pytorch", "focal", "adam", "surface_dice")]
    assert all(part in methods.text for part in ("mine.UNet", "learning rate 0.25", "pretrained"))
    assert "someone" not in methods.text
    assert set(re.findall(r"\[@(\w+)]", " ".join(COMPONENTS.values()))) <= WORKS.keys()


def test_an_ensembles_methods_claim_no_repeats_and_give_each_members_loss(tmp_path):
    members = [make_run(tmp_path / "a", 0), make_run(tmp_path / "b", 1, loss={"logarithmic": False})]
    scores = make_run(tmp_path / "scores", 0, summary={"evaluation": {"runs": list(map(str, members))}})
    [setting] = settings_of(scores)
    text = setting.methods(False).text
    assert "repeated" not in text and "The masks came from 2 networks with 6 training cases each" in text
    assert "negative logarithm" in text and "or, in other runs, the sum of the soft Dice loss" in text
