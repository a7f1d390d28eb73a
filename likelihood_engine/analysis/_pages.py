"""Self-contained HTML pages, from the templates in this folder."""

import base64
import io
import os
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _distributed
from .._files import replacing

FORMAT_VERSION = 1
MOST_IN_A_CORNER = 16
_DOTS_AN_INCH = 130
_PIXELS_AN_INCH = 95


def image(axes: np.ndarray) -> dict[str, Any]:
    buffer = io.BytesIO()
    figure = axes.flat[0].figure
    width = figure.get_figwidth()
    # A very wide figure is shrunk to the page, and needs fewer dots.
    figure.savefig(buffer, format="png", dpi=min(_DOTS_AN_INCH, 12 * _DOTS_AN_INCH / width))
    png = base64.b64encode(buffer.getvalue()).decode()
    return {"png": png, "width": int(_PIXELS_AN_INCH * width)}


def write_page(
    path: str | os.PathLike[str], template: str, contents: Callable[[], dict[str, Any]]
) -> None:
    """In the leading process. The others wait, or they would leave while it is still drawing."""
    import jinja2

    def write() -> None:
        loader = jinja2.FileSystemLoader(pathlib.Path(__file__).parent)
        page = jinja2.Environment(loader=loader, autoescape=True).get_template(template)
        text = page.render(format_version=FORMAT_VERSION, **contents())
        with replacing(pathlib.Path(path)) as draft:
            draft.write_text(text, encoding="utf-8")

    _distributed.as_leader(write)
