"""The page of a series: its table, and its curve over the shots."""

from mpcache.report import charts
from mpcache.report.cells import model_name, series_cells
from mpcache.report.templates import TEMPLATES
from mpcache.specs import Json


def series_page(results: Json) -> bytes:
    rows = results["results"]
    has_curve = len(rows) > 1 and rows[0]["shots"] != rows[-1]["shots"] and results["metrics"]
    html = TEMPLATES.get_template("series.html").render(
        name=model_name(results),
        warnings=results["warnings"],
        table=series_cells(results),
        curve=charts.against_shots(rows) if has_curve else None,
    )
    return html.encode()
