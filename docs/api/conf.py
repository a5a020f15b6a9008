"""Builds the API reference from the docstrings: ``sphinx-build -W docs/api build/api``."""

import re

from gpuclust import __version__ as release  # noqa: F401

project = "gpuclust"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
default_role = "py:obj"  # so `KMeans` in a docstring is a link
autodoc_typehints = "none"  # the docstrings give the types in words
autodoc_default_options = {
    "members": True,
    "inherited-members": "object, BaseEstimator, _MetadataRequester, _SetOutputMixin",
    "exclude-members": ", ".join(f"set_{name}_request" for name in ("fit", "partial_fit", "score")),
}


def escape_attributes(app, what, name, value, options, lines):
    """Keep reStructuredText from reading the n_iter_ in a shape as a link."""
    lines[:] = [
        re.sub(r"(?<=\w)_(?=[ ,)])", r"\\_", line) if " of shape " in line else line for line in lines
    ]


def setup(app):
    app.connect("autodoc-process-docstring", escape_attributes)
