"""Fill the template, and write the page."""

import base64
import shlex
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

import medtrain
from medtrain import console
from medtrain.files import write_text, writing_out
from medtrain.imaging.colours import colour
from medtrain.report.charts import learning_charts, spread_chart
from medtrain.report.comparison import compare_all, differing_settings
from medtrain.report.overlays import Gallery, make_gallery
from medtrain.report.studies import Study, read_studies
from medtrain.scoring.summary import RESAMPLES
from medtrain.text import counted


def write_report(
    folders: Sequence[Path], out: Path, *, images: bool = True, data_root: Path | None = None, trust_code: bool = False
) -> None:
    studies = read_studies(folders)
    with writing_out(out):
        # Before the predictions, which can take long.
        out.parent.mkdir(parents=True, exist_ok=True)
    galleries = {study: make_gallery(study, data_root, trust_code) for study in studies if images and study.scores}
    for study, gallery in galleries.items():
        for obstacle in gallery.obstacles:
            console.warn(f"Overlays of {study.name} are left out. {obstacle}")
    page = _render(studies, galleries, images)
    with writing_out(out):
        write_text(out, page)


def _render(studies: Sequence[Study], galleries: dict[Study, Gallery], images: bool) -> str:
    environment = Environment(
        loader=PackageLoader("medtrain.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": _number,
        "data_url": _data_url,
        "clock": console.clock,
        "counted": counted,
        "shell_word": shlex.quote,
    }
    environment.globals |= {"colour": colour, "studies": studies, "resamples": RESAMPLES}
    trained = [study for study in studies if study.runs]
    return environment.get_template("page.html").render(
        version=medtrain.__version__,
        scored=[study for study in studies if study.scores],
        trained=trained,
        learning=learning_charts(studies),
        spread=spread_chart(studies),
        comparisons=compare_all(studies),
        settings=differing_settings(trained),
        galleries=galleries,
        images=images,
    )


def _number(value: object, style: str = ".3f") -> str:
    return format(value, style).replace("-", "\N{MINUS SIGN}") if isinstance(value, int | float) else "–"


def _data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
