"""The page on which a person reviews suspect labels and near-duplicates."""

import shlex

from mpcache.data.dataset import Dataset
from mpcache.figures import label_text
from mpcache.report.templates import TEMPLATES
from mpcache.report.thumbnails import thumbnail
from mpcache.specs import Json, Preprocessing

MOST_SUSPECTS, MOST_PAIRS = 120, 48


def audit_page(results: Json, dataset: Dataset, preprocessing: Preprocessing) -> bytes:
    items = {item.path: item for item in dataset.items}
    html = TEMPLATES.get_template("audit.html").render(
        **results,
        shown_suspects=results["suspects"][:MOST_SUSPECTS],
        shown_pairs=results["duplicates"][:MOST_PAIRS],
        command_line=results["command"] and shlex.join(["mpcache", *results["command"]]),
        picture=lambda path: thumbnail(dataset, items[path], preprocessing),
        label_text=label_text,
    )
    return html.encode()
