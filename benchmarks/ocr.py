"""PaddleOCR's recognizer and detector, as RapidOCR ships them, on rendered text.

WIKITEXT holds valid.txt to calibrate on and test.txt to measure on. The fonts are matplotlib's.

python benchmarks/ocr.py WIKITEXT -o DIR
"""

import itertools
import re
import string
from importlib.resources import files
from pathlib import Path

import click
import jiwer
import matplotlib
import numpy as np
from harness import report_targets
from PIL import Image, ImageDraw, ImageFont
from rapidocr import RapidOCR
from task_comparison import Score, compare_on_task

from onnxpress.runtime.inference.session import Session

RECOGNIZER, DETECTOR = (Path(str(files("rapidocr") / "models" / f"PP-OCRv6_{x}_small.onnx")) for x in ("rec", "det"))
FONTS = sorted(Path(matplotlib.get_data_path(), "fonts", "ttf").glob("DejaVuS*[!y].ttf"))
CODE_CHARACTERS = list(string.ascii_letters + string.digits + ",.-()$%")
LINE_COUNT, LINE_HEIGHT, PAGE_SIZE, LINES_PER_PAGE = 400, 48, (480, 320), 6


def render_lines(path: Path, count: int) -> list[tuple[str, Image.Image]]:
    """Runs of two to five words, in random fonts, sizes and colors, with noise. Half end in a random code."""
    generator, words, lines = np.random.default_rng(0), re.findall(r"(?<= )[A-Za-z0-9]+(?= )", path.read_text()), []
    for start in generator.integers(len(words) - 5, size=count):
        text = " ".join(words[start : start + generator.integers(2, 6)])
        text += generator.choice(["", " " + "".join(generator.choice(CODE_CHARACTERS, 8))])
        font = ImageFont.truetype(generator.choice(FONTS), generator.integers(14, 30))
        background, foreground = (tuple(generator.integers(*bounds, 3)) for bounds in ((190, 256), (0, 90)))
        image = Image.new("RGB", (int(font.getlength(text)) + 8, sum(font.getmetrics()) + 6), background)
        ImageDraw.Draw(image).text((4, 3), text, foreground, font)
        noise = generator.normal(0, generator.uniform(0, 8), (image.height, image.width, 3))
        lines.append((text, Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))))
    return lines


def render_pages(path: Path, count: int) -> list[tuple[str, Image.Image]]:
    lines = [line for line in render_lines(path, 2 * count * LINES_PER_PAGE) if line[1].width < PAGE_SIZE[0] - 20]
    pages = []
    for group in itertools.batched(lines[: count * LINES_PER_PAGE], LINES_PER_PAGE, strict=True):
        page = Image.new("RGB", PAGE_SIZE, group[0][1].getpixel((0, 0)))
        for index, (_, image) in enumerate(group):
            page.paste(image, (10, 10 + 50 * index))
        pages.append((" ".join(text for text, _ in group), page))
    return pages


def convert_to_input(image: Image.Image) -> np.ndarray:
    return np.asarray(image, np.float32).transpose(2, 0, 1)[None, ::-1] / 127.5 - 1


def convert_line(image: Image.Image) -> np.ndarray:
    """As RapidOCR does: scaled to the model's height, and padded to a width of at least 320."""
    x = convert_to_input(image.resize((image.width * LINE_HEIGHT // image.height, LINE_HEIGHT)))
    return np.pad(x, [(0, 0)] * 3 + [(0, max(320 - x.shape[3], -x.shape[3] % 32))])


def save_calls(directory: Path, inputs: list[np.ndarray]) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    for index, x in enumerate(inputs):
        np.savez(directory / f"{index:03}.npz", x=x)
    return directory


def read_lines(path: Path, inputs: list[np.ndarray]) -> list[list[int]]:
    """Each line's character indices, by greedy CTC decoding."""
    session = Session(path)
    return [[code for code, _ in itertools.groupby(session([x])[0][0].argmax(1)) if code] for x in inputs]


def score_pages(detector: Path, recognizer: Path, pages: list[tuple[str, Image.Image]]) -> Score:
    """The characters that RapidOCR reads correctly."""
    engine = RapidOCR(params={"Det.model_path": detector, "Rec.model_path": recognizer, "Global.log_level": "error"})
    texts = (" ".join(engine(image, use_cls=False).txts or ()) for _, image in pages)
    return Score.from_flags([1 - jiwer.cer(page[0], text) for page, text in zip(pages, texts, strict=True)])


@click.command(help=__doc__)
@click.argument("wikitext", type=Path)
@click.option("-o", "directory", type=Path, required=True, help="Where the files are kept.")
def main(wikitext: Path, directory: Path) -> None:
    calibration, validation = wikitext / "valid.txt", wikitext / "test.txt"
    lines, test_lines = ([convert_line(x) for _, x in render_lines(p, LINE_COUNT)] for p in (calibration, validation))
    expected, recognizer = read_lines(RECOGNIZER, test_lines), directory / "recognizer.onnx"
    line_row, _ = compare_on_task(
        (RECOGNIZER, recognizer),
        [RECOGNIZER],
        save_calls(directory / "lines", lines),
        [sorted(test_lines, key=np.size)[LINE_COUNT // 2]],
        lambda path: Score.from_flags([x == y for x, y in zip(read_lines(path, test_lines), expected, strict=True)]),
        "Lines equal, %",
    )
    pages, test_pages = render_pages(calibration, 64), render_pages(validation, 16)
    page_row, _ = compare_on_task(
        (DETECTOR, directory / "detector.onnx"),
        [DETECTOR],
        save_calls(directory / "pages", [convert_to_input(image) for _, image in pages]),
        [convert_to_input(test_pages[0][1])],
        lambda path: score_pages(path, recognizer if path.stem == "detector" else RECOGNIZER, test_pages),
        "Characters right, %",
    )
    report_targets(
        {
            "the recognizer 5x smaller": line_row.compression_ratio >= 5,
            "the recognizer no slower": line_row.speedup >= 1,
            "96% of lines equal": line_row.drop <= 4,
            "pages within a point, from both files": page_row.drop <= 1,
        }
    )


if __name__ == "__main__":
    main()
