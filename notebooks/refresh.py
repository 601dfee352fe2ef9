"""Run notebooks and store their outputs: `python notebooks/refresh.py [NAME...]`, or `make notebooks` for all.

GitHub strips styles and inline drawings from HTML outputs. So each grid of tiles and each drawing is stored as a
plain picture, between the parts of the HTML that stood around it. Local paths are taken out.
"""

import base64
import io
import os
import re
import sys
import tempfile
import textwrap
from html import unescape
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from PIL import Image, ImageDraw, ImageFont

FOLDER = Path(__file__).parent
TILE, GAP, TILES_IN_A_ROW = 160, 12, 6
LINE_HEIGHT, LINE_LENGTH = 13, 28

PANEL = re.compile(r'<div class="tex2jax_ignore[^>]*>(.*)</div>', re.DOTALL)
GRID_OR_DRAWING = re.compile(r"<div[^>]*>((?:<figure.*?</figure>)+|<svg.*?</svg>)</div>", re.DOTALL)
STYLE = re.compile(r' style="[^"]*"')
#: Python begins a warning with a file and a line number, and ends it with that line of code.
WARNING = re.compile(r"^\S+:\d+: (\w+Warning: .*\n)(?:  .*\n)?", re.MULTILINE)


def execute(notebook: nbformat.NotebookNode, scratch: Path) -> None:
    """Run it on this interpreter, with `scratch` for all that it writes."""
    # With no folder to search, the only kernel is ipykernel's own.
    kernels = KernelSpecManager(kernel_dirs=[])
    manager = AsyncKernelManager(kernel_spec_manager=kernels, connection_file=str(scratch / "kernel.json"))
    resources = {"metadata": {"path": FOLDER}}
    client = NotebookClient(notebook, manager, timeout=240, record_timing=False, resources=resources)
    client.coalesce_streams = True
    environment = {
        **os.environ,
        "HF_DATASETS_CACHE": str(scratch / "cache"),
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_OFFLINE": "1",
        "IPYTHONDIR": str(scratch),
        "TMPDIR": str(scratch),
    }
    client.execute(env=environment, cleanup_kc=True)


def lines_of(html: str) -> list[str]:
    """The text of each innermost element, wrapped to the width of a tile."""
    texts = [unescape(text) for text in re.findall(r">([^<]+)<", html)]
    return [line for text in texts for line in textwrap.wrap(text, LINE_LENGTH)]


def caption_font() -> ImageFont.FreeTypeFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 10)
    except OSError:  # Pillow's own has no accented letters
        return ImageFont.load_default(11)


def draw_tile(figure: str) -> Image.Image:
    frame, _, caption = figure.partition("<figcaption")
    lines, font = lines_of(caption), caption_font()
    tile = Image.new("RGB", (TILE, TILE + 4 + LINE_HEIGHT * len(lines)), "white")
    draw = ImageDraw.Draw(tile)
    if found := re.search(r'base64,([^"]+)"[^>]* width="(\d+)"', frame):
        picture, width = Image.open(io.BytesIO(base64.b64decode(found[1]))), int(found[2])
        picture = picture.resize((width, picture.height * width // picture.width), Image.Resampling.NEAREST)
        tile.paste(picture, (0, TILE - picture.height))
    else:
        draw.rectangle((0, TILE // 3, TILE - 1, TILE - 1), outline="#e5484d", width=2)
        draw.multiline_text((6, TILE // 3 + 6), "\n".join(lines_of(frame)), "black", font, spacing=2)
    for number, line in enumerate(lines):
        draw.text((0, TILE + 3 + LINE_HEIGHT * number), line, "black", font)
    return tile


def draw_grid(figures: str) -> dict[str, bytes]:
    tiles = [draw_tile(figure) for figure in re.findall("<figure.*?</figure>", figures, re.DOTALL)]
    row_height = max(tile.height for tile in tiles) + GAP
    rows = -(-len(tiles) // TILES_IN_A_ROW)
    sheet = Image.new("RGB", (min(len(tiles), TILES_IN_A_ROW) * (TILE + GAP) + GAP, rows * row_height), "white")
    for number, tile in enumerate(tiles):
        row, column = divmod(number, TILES_IN_A_ROW)
        sheet.paste(tile, (GAP + column * (TILE + GAP), GAP // 2 + row * row_height))
    sheet.save(encoded := io.BytesIO(), "JPEG", quality=65, optimize=True)
    return {"image/jpeg": encoded.getvalue()}


def draw_svg(svg: str) -> dict[str, bytes]:
    import resvg_py

    fonts = {"font_family": "DejaVu Sans"} if sys.platform == "linux" else {}
    return {"image/png": bytes(resvg_py.svg_to_bytes(svg_string=svg, background="white", zoom=1.25, **fonts))}


def for_github(output: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    """One output as several, if it is a view with pictures in it."""
    panel = PANEL.fullmatch(output.get("data", {}).get("text/html", ""))
    if panel is None:
        return [output]
    outputs = []
    for number, part in enumerate(GRID_OR_DRAWING.split(panel[1])):
        if number % 2:
            pictures = draw_svg(part) if part.startswith("<svg") else draw_grid(part)
            data = {kind: base64.b64encode(picture).decode() for kind, picture in pictures.items()}
        else:
            data = {"text/html": f"<div>{STYLE.sub('', part)}</div>"} if part else {}
        if data:
            outputs.append(nbformat.v4.new_output("display_data", data))
    return outputs


def without_local_paths(text: str, scratch: Path) -> str:
    return re.sub(re.escape(str(scratch)) + r"(/tmp\w+)?", "data", text)


def make_storable(notebook: nbformat.NotebookNode, scratch: Path) -> nbformat.NotebookNode:
    """`notebook` has just been run in `scratch`."""
    notebook = nbformat.reads(without_local_paths(nbformat.writes(notebook), scratch), as_version=4)
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [stored for output in cell.outputs for stored in for_github(output)]
        for output in cell.get("outputs", []):
            if output.output_type == "stream":
                output.text = WARNING.sub(r"\1", output.text)
    return notebook


def main(names: list[str]) -> None:
    for path in [FOLDER / f"{name}.ipynb" for name in names] or sorted(FOLDER.glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        with tempfile.TemporaryDirectory() as scratch:
            execute(notebook, Path(scratch))
        nbformat.write(make_storable(notebook, Path(scratch)), path)
        print(f"{path.name}: {path.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main(sys.argv[1:])
