import base64
import os
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from chromium import open_tab
from PIL import ImageColor
from report_runs import CASES, LABELS, report

from medtrain.files import write_text
from medtrain.imaging.colours import colour
from medtrain.scoring.table import cases_text, read_cases

RUN_NAME = "<img src=run>"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        (pytest.fail if os.environ.get("MEDTRAIN_REQUIRE_BROWSER") == "1" else pytest.skip)("no chromium on PATH")
    with open_tab(program, tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture(scope="module")
def page(tmp_path_factory, marked_folds):
    """A cross-validation beside a run, so that every section is there."""
    folder = tmp_path_factory.mktemp("page")
    report(folder / "report.html", marked_folds[0].parent, shutil.copytree(marked_folds[0], folder / RUN_NAME))
    return folder / "report.html"


def test_names_stay_text_and_nothing_is_fetched_even_without_the_policy(tab, page):
    assert tab.visit(page, with_policy=False) == []
    assert tab.evaluate("document.title") == "2 runs · medtrain report"
    assert tab.each("script, [onerror], [href], img:not([src^='data:'])", "element.outerHTML") == []
    assert set(tab.each("#spread tbody th", "element.textContent")) == set(CASES)
    assert set(tab.each("#scores tbody th", "element.textContent")) == {*LABELS, "Mean"}
    assert RUN_NAME in tab.each("#comparison th", "element.textContent")


def test_every_picture_shows_under_the_policy(tab, page):
    tab.visit(page)
    assert tab.each(".chart img", "element.naturalWidth > 0") == [True] * 3
    assert tab.each(".plane img", "element.naturalWidth > 0") == [True] * 18
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_twenty_runs_open_as_one_ranked_table(tab, tmp_path, marked_folds):
    runs = [shutil.copytree(marked_folds[0], tmp_path / f"run-{number}") for number in range(20)]
    for number, run in enumerate(runs):
        config, table = run / "config.yaml", run / "cases.csv"
        config.write_text(config.read_text().replace("seed: 0", f"seed: {number}", 1))
        write_text(table, cases_text([replace(score, dice=number / 20) for score in read_cases(table)]))
    report(tmp_path / "report.html", *runs, "--no-images")
    tab.visit(tmp_path / "report.html")
    assert tab.each("#overview tbody bdi", "element.textContent") == [run.name for run in reversed(runs)]
    assert tab.each("#overview .setting", "element.textContent") == [f"seed={seed}" for seed in reversed(range(20))]
    assert len(set(tab.each("#overview .swatch", "element.style.background"))) == 20
    assert tab.each("#comparison .clear", "element.outerHTML") == []
    assert tab.evaluate("document.body.scrollHeight") < 1500
    tab.each("details", "element.open = true")
    assert max(box["height"] for box in tab.boxes("#overview tbody tr, #settings td")) < 45
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_names_in_a_chart_are_neither_formulas_nor_markup(tab, page):
    tab.visit(page)
    [source] = tab.each("#spread img", "element.src")
    texts = [text.text for text in ElementTree.fromstring(base64.b64decode(source.partition(",")[2])).iter()]
    assert "$x_1$ 肝 <img src=label>" in texts


@pytest.mark.parametrize("position, plane, nearest", [(0, "Axial", "RP"), (1, "Coronal", "RS"), (2, "Sagittal", "PS")])
def test_a_marked_cube_is_square_and_lies_by_its_marks(tab, page, position, plane, nearest):
    tab.visit(page)
    tile = f".overlay:first-of-type .plane:nth-child({position + 1})"
    assert tab.each(f"{tile} .title", "element.textContent") == [plane]
    [box] = tab.boxes(f"{tile} img")
    rows, columns = np.nonzero((np.abs(tab.pixels(box) - np.array(ImageColor.getrgb(colour(0)))) < 12).all(axis=2))
    side = box["width"] * 6 / 40  # The cube's edge over the scan's longest, in mm.
    assert [np.ptp(rows), np.ptp(columns)] == pytest.approx([side, side], abs=3)

    cube = np.array([box["x"] + columns.mean(), box["y"] + rows.mean()])
    distances = {
        letter: np.linalg.norm(cube - [mark["x"], mark["y"]])
        for letter, mark in zip(
            tab.each(f"{tile} .mark", "element.textContent"), tab.boxes(f"{tile} .mark"), strict=True
        )
    }
    assert set(sorted(distances, key=distances.get)[:2]) == set(nearest)
