"""`report.html`: one file that opens offline, for one run or for several laid over each other."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from isotrain.config.fields import Tree, flattened
from isotrain.run.folder import RunFolder
from isotrain.run.report.curves import Curve, read_curves
from isotrain.run.report.overview import overview, rank
from isotrain.run.report.samples import read_samples
from isotrain.terminal import printable

# Told apart also by those who see few colours.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f"]
_MEDIA_BYTES = 24 * 2**20


class Run(NamedTuple):
    folder: RunFolder
    config: Tree
    summary: Mapping[str, Any]


def render(runs: Sequence[Run]) -> list[bytes]:
    """In pieces: as one string, with its media, the page would take several times its size."""
    colours = [_COLOURS[number % len(_COLOURS)] for number in range(len(runs))]
    charts: dict[str, list[tuple[int, Curve, bool]]] = {}
    for number, run in enumerate(runs):
        for title, curve in read_curves(run.folder).items():
            is_validation_loss = title == "val_loss"
            charts.setdefault("Loss" if is_validation_loss else title, []).append((number, curve, is_validation_loss))
    marks = [
        {"colour": colour, "best": run.summary["best_step"], "restarts": run.summary.get("resumed_at", [])}
        for run, colour in zip(runs, colours, strict=True)
    ]
    names = [run.folder.path.name for run in runs]
    settings = [dict(flattened(run.config)) for run in runs]
    table = {key: [each.get(key) for each in settings] for own in settings for key in own}
    page = _template().generate(
        runs=runs,
        names=names if len(set(names)) == len(names) else [str(run.folder.path) for run in runs],
        colours=colours,
        overviews=[overview(run.config, run.summary) for run in runs],
        ranking=rank([run.summary for run in runs]),
        charts=list(charts),
        plots={"charts": list(charts.values()), "runs": marks},
        galleries=[read_samples(run.folder, run.summary["best_step"], _MEDIA_BYTES // len(runs)) for run in runs],
        settings=table,
        differences={key: row for key, row in table.items() if key != "output" and row.count(row[0]) < len(row)},
    )
    return [*(piece.encode() for piece in page), *_scripts()]


@cache
def _scripts() -> list[bytes]:
    from plotly.offline import get_plotlyjs

    own = Path(__file__).with_name("charts.js").read_bytes()
    return [b"<script>", get_plotlyjs().encode(), b"</script>\n<script>\n", own, b"</script>\n</body>\n</html>\n"]


@cache
def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.ChainableUndefined)
    environment.filters |= {"shown": _shown, "size": _size}
    return environment.get_template("page.html")


def _size(size: float | None) -> str:
    if not size:
        return ""
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def _shown(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return format(value, "," if isinstance(value, int) else ".6g")
    return printable(str(value))
