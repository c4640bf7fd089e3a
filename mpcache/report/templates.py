"""The pages' templates, in which all text is escaped."""

import jinja2

from mpcache.figures import TITLES, figure_text, printable
from mpcache.paths import without_absolute_paths
from mpcache.version import __version__

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("mpcache.report", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["text"] = lambda value: printable(without_absolute_paths(str(value)))
TEMPLATES.globals |= {"figure": figure_text, "titles": TITLES, "version": __version__}
