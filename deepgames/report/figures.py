"""A page's charts as PDF and PNG figures, for papers. They need no browser and no display."""

import base64
import io
from pathlib import Path

import numpy as np
import vl_convert
from PIL import Image

from deepgames.lab.store.folder import writing
from deepgames.report import vega
from deepgames.report.charts import sheet_spec
from deepgames.report.content import Report

WIDTH = 900  # points
RED, BLUE = (207, 52, 52), (31, 111, 180)


def weights_sheet(images: np.ndarray) -> str:
    """An SVG with an image of each unit's weights, scaled by that unit's largest weight.

    Three channels are colours. Otherwise the first is shown, in red where it is positive.
    """
    count, height, width, channels = images.shape
    with np.errstate(invalid="ignore"):
        scaled = np.nan_to_num(images / np.abs(images).max(axis=(1, 2, 3), keepdims=True))
    if channels == 3:
        colours = 127.5 * (1 + scaled)
    else:
        first = scaled[..., :1]
        colours = 255 + (np.where(first > 0, RED, BLUE) - 255) * np.abs(first)
    columns = min(count, 16)
    rows = -(-count // columns)
    gaps = [(0, rows * columns - count), (0, 1), (0, 1), (0, 0)]
    tiles = np.pad(colours, gaps, constant_values=255).astype(np.uint8)
    sheet = np.vstack([np.hstack(list(row)) for row in np.split(tiles, rows)])
    Image.fromarray(sheet).save(png := io.BytesIO(), "png")
    zoom = WIDTH / (max(columns, 8) * (width + 1))
    size = f'width="{zoom * columns * (width + 1)}" height="{zoom * rows * (height + 1)}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size}><image {size} '
        f'image-rendering="optimizeSpeed" '
        f'href="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"/></svg>'
    )


def _save(svg: str, folder: Path, title: str) -> None:
    folder.mkdir(exist_ok=True)
    name = title.lower().replace(" ", "-")
    with writing(folder / f"{name}.png") as file:
        file.write(vl_convert.svg_to_png(svg, scale=1.5))
    with writing(folder / f"{name}.pdf") as file:
        file.write(vl_convert.svg_to_pdf(svg))


def save_figures(page: Report, folder: Path) -> None:
    sheets = {one.title: sheet_spec(one.charts, WIDTH) for one in page.sections if one.charts}
    for title, svg in zip(sheets, vega.as_svg(list(sheets.values())), strict=False):
        _save(svg, folder, title)
    if page.units and page.units.images is not None:
        _save(weights_sheet(page.units.images), folder, "First-layer weights")
