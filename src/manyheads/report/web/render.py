"""Join a page's template, styles, scripts and data into one HTML file that asks for nothing else."""

import zlib
from base64 import b64encode
from collections.abc import Mapping
from functools import cache
from html import escape
from typing import Any

import numpy as np
from jinja2 import ChoiceLoader, Environment, PackageLoader, PrefixLoader, StrictUndefined
from numpy.typing import NDArray

from manyheads.report.escaping import displayable, visible


def render_page(
    package: str,
    template: str,
    title: str,
    data: Mapping[str, Any],
    arrays: Mapping[str, NDArray[np.uint8]] | None = None,
) -> str:
    """Render `template`, which lies in the `assets` folder of `package` and extends `web/base.html`.

    Each of `arrays` gets an element of its own, so that the browser inflates only those that it shows.
    """
    packed = {name: _packed(values) for name, values in (arrays or {}).items()}
    page = _templates(package).get_template(template)
    return page.render(title=visible(title), data=displayable(data), arrays=packed)


def framed(page: str) -> str:
    """The page for a notebook cell. A frame keeps its ids, styles and keys apart from the notebook's."""
    return (
        '<iframe title="Attention heads" style="width:100%;height:860px;border:0;resize:vertical" '
        f'srcdoc="{escape(page)}"></iframe>'
    )


@cache
def _templates(package: str) -> Environment:
    shared = PrefixLoader({"web": PackageLoader("manyheads.report.web", "assets")})
    loader = ChoiceLoader([shared, PackageLoader(package, "assets")])
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates


def _packed(values: NDArray[np.uint8]) -> str:
    # Attention weights hold runs of zeros but few repeated strings, so searching for strings is wasted time.
    packer = zlib.compressobj(strategy=zlib.Z_RLE)
    return b64encode(packer.compress(values.tobytes()) + packer.flush()).decode()
