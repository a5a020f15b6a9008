"""Runs notebooks and stores their outputs: ``python notebooks/refresh.py notebooks/[1-4]*.ipynb``.

The fifth times the reader's own machine and the sixth shows large pictures, so they are kept without outputs.
"""

import base64
import io
import sys

import nbformat
from nbclient import NotebookClient
from PIL import Image


def quantised(encoded):
    """A palette of 256 colours makes a picture a third of the size."""
    picture, file = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB"), io.BytesIO()
    picture.quantize(256, Image.Quantize.FASTOCTREE).save(file, "png", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


for path in sys.argv[1:]:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, record_timing=False).execute()
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            if "image/png" in output.get("data", ()):
                output.data["image/png"] = quantised(output.data["image/png"])
    nbformat.write(notebook, path)
