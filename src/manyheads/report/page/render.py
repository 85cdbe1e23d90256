"""Join the page's template, styles, scripts and data into one HTML file that asks for nothing else."""

import zlib
from base64 import b64encode
from collections.abc import Mapping
from html import escape
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import NDArray

from manyheads.report.escaping import displayable, visible

FORMAT_VERSION = 1

_TEMPLATES = Environment(
    loader=PackageLoader("manyheads.report.page", "assets"), autoescape=True, undefined=StrictUndefined
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}


def render_page(data: Mapping[str, Any], maps: Mapping[str, NDArray[np.uint8]]) -> str:
    """Each of `maps` gets an element of its own, so that the browser inflates only those that it shows."""
    return _TEMPLATES.get_template("page.html").render(
        title=visible(data["model"]),
        data={"format_version": FORMAT_VERSION, **displayable(data)},
        maps={name: _packed(values) for name, values in maps.items()},
    )


def framed(page: str) -> str:
    """The page for a notebook cell. A frame keeps its ids, styles and keys apart from the notebook's."""
    return (
        '<iframe title="Attention heads" style="width:100%;height:860px;border:0;resize:vertical" '
        f'srcdoc="{escape(page)}"></iframe>'
    )


def _packed(values: NDArray[np.uint8]) -> str:
    # Attention weights hold runs of zeros but few repeated strings, so searching for strings is wasted time.
    packer = zlib.compressobj(strategy=zlib.Z_RLE)
    return b64encode(packer.compress(values.tobytes()) + packer.flush()).decode()
