"""DETR's mAP, from one file that takes any height and width. Images get a shorter side of 480.

COCO holds calibration/ and validation/ images, classes.txt, and labels/ in YOLO's format.

python benchmarks/detection.py COCO -o DIR [--size 23.5MB]
"""

import contextlib
import io
from pathlib import Path

import click
import numpy as np
from harness import report_targets
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.special import softmax
from task_comparison import Score, compare_on_task

import onnxpress
from onnxpress.inputs.session_data import open_data_for_session
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metadata import Metadata

MODEL, SHAPE = "hf:facebook/detr-resnet-50", (1, 3, 480, 640)


def make_annotations(boxes_by_image: list[np.ndarray], class_count: int) -> COCO:
    """Each row is a class index, a box's center and size, and optionally a score. IoU needs no image size."""
    rows = [(image, row) for image, boxes in enumerate(boxes_by_image) for row in boxes]
    annotations = COCO()
    annotations.dataset = {
        "images": [{"id": index} for index in range(len(boxes_by_image))],
        "categories": [{"id": index} for index in range(class_count)],
        "annotations": [
            {"id": index, "image_id": image, "category_id": int(row[0]), "score": row[-1], "iscrowd": 0, "area": 1}
            | {"bbox": [*(row[1:3] - row[3:5] / 2), *row[3:5]]}
            for index, (image, row) in enumerate(rows, 1)
        ],
    }
    annotations.createIndex()
    return annotations


def score_detections(labels: list[np.ndarray], detections: list[np.ndarray], class_count: int) -> Score:
    """COCO's mAP over IoU thresholds from 0.5 to 0.95. Boxes are matched once, and the matches are resampled."""
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(*(make_annotations(x, class_count) for x in (labels, detections)), "bbox")
        evaluator.params.areaRng, evaluator.params.maxDets = [[0, 2]], [100]
        evaluator.evaluate()
    matches = np.array(evaluator.evalImgs).reshape(class_count, len(labels))

    def compute_map(indices: np.ndarray) -> float:
        evaluator.evalImgs = matches[:, indices].ravel().tolist()
        with contextlib.redirect_stdout(io.StringIO()):
            evaluator.accumulate()
        precision = evaluator.eval["precision"]
        return 100 * float(precision[precision >= 0].mean())

    return Score(len(labels), compute_map)


def score_file(path: Path, metadata_file: Path, coco: Path) -> Score:
    session, described = Session(path), Session(metadata_file)
    images, names = (
        open_data_for_session(described, coco / "validation"),
        (coco / "classes.txt").read_text().splitlines(),
    )
    classes = np.array(
        [names.index(x) if x in names else -1 for x in Metadata.from_properties(described.metadata).classes]
    )
    detections = []
    for index in range(images.sample_count):
        (logits,), (boxes,) = session(images.read(np.array([index])).inputs)
        probabilities = softmax(logits, 1)[:, :-1]
        detections.append(np.c_[classes[probabilities.argmax(1)], boxes, probabilities.max(1)])
    files = sorted((coco / "validation").iterdir())
    labels = [np.array((coco / "labels" / f"{x.stem}.txt").read_text().split(), float).reshape(-1, 5) for x in files]
    return score_detections(labels, detections, len(names))


@click.command(help=__doc__)
@click.argument("coco", type=Path)
@click.option("-o", "directory", type=Path, required=True, help="Where the files are kept.")
@click.option("--size", default="23.5MB", help="The goal; empty for none.")
def main(coco: Path, directory: Path, size: str) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    original = directory / "detr-float32.onnx"
    if not original.exists():
        onnxpress.export(MODEL, original, inputs=onnxpress.InputOptions(shape=SHAPE))
    row, _ = compare_on_task(
        (original, directory / f"detr{size}.onnx"),
        [MODEL, "--input-shape", ",".join(map(str, SHAPE)), *(["--size", size] if size else [])],
        coco / "calibration",
        open_data_for_session(Session(original), coco / "validation").read_typical_batch().inputs,
        lambda path: score_file(path, original, coco),
        "mAP",
    )
    report_targets(
        {"7x smaller": row.compression_ratio >= 7, "1.5x as fast": row.speedup >= 1.5, "within 1.5": row.drop <= 1.5}
    )


if __name__ == "__main__":
    main()
