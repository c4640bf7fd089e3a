"""The files of annotation tools. Those of CVAT, COCO and Label Studio are read; the rest are named."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

from mpcache.data import containers
from mpcache.data.dataset import SPLIT_NAMES
from mpcache.data.listing import Listing
from mpcache.errors import MpcacheError
from mpcache.runtime.progress import log
from mpcache.specs import Json

SUFFIXES = (".xml", ".json", ".txt")
EDGE_BYTES = 2**16  # a format is recognised by this much of the file's start and end
FILES_IN_A_FOLDER = 20
MOST_FILES = 2000
WHOLE_IMAGE = 0.98  # of its area; a box that large is how some tools write a tag
REMEDY = (
    "mpcache labels whole images, from a table, CVAT's tags or COCO without boxes. Export one of those or, "
    "if the folders are the classes, give --class-depth 1."
)


class Format(NamedTuple):
    name: str
    suffix: str
    marks: tuple[str, ...]  # patterns that all occur in such a file
    class_name: str = ""  # a pattern for the names of its classes


CVAT = Format("CVAT", ".xml", (r"<annotations[\s>]",), r'\blabel="([^"]*)"')
COCO = Format(
    "COCO",
    ".json",
    (r'"(images|annotations)"\s*:\s*\[', r'"(category_id|categories)"', r'"(file_name|image_id)"'),
)
FORMATS = (
    CVAT,
    Format(
        "Pascal VOC", ".xml", (r"<annotation[\s>]", "<object>"), r"<name>\s*([^<]*?)\s*</name>\s*<(?!/owner)"
    ),
    COCO,
    Format("LabelMe", ".json", ('"shapes"', '"imagePath"'), r'"label"\s*:\s*"([^"]*)"'),
    Format(
        "VGG Image Annotator", ".json", ('"(regions|_via_settings)"', '"(file_attributes|_via_img_metadata)"')
    ),
    Format("Datumaro", ".json", ('"categories"', r'"items"\s*:', '"(label_id|dm_format_version)"')),
    Format("Create ML", ".json", ('"annotations?"', '"coordinates"'), r'"label"\s*:\s*"([^"]*)"'),
    Format("FiftyOne", ".json", (r'"classes"\s*:', r'"labels"\s*:\s*\{')),
    Format("Supervisely", ".json", ('"tags"', '"objects"', '"size"'), r'"classTitle"\s*:\s*"([^"]*)"'),
    Format("YOLO", ".txt", (r"\A\s*\d+( +\d(\.\d+)?(e-\d+)?){4,} *\r?(\n|\Z)", r"0\.\d")),
    Format("KITTI", ".txt", (r"\A[A-Za-z]\S*( -?[\d.]+){14}",), r"(?m)^([A-Za-z]\S*)"),
)


class Annotation(NamedTuple):
    path: str
    format: Format
    classes: set[str]  # those that its start and end name, in lower case


class AnnotationError(MpcacheError):
    """The file has labels of a kind that mpcache cannot use. The folders beside it may be no classes."""


def find_annotations(listing: Listing) -> list[Annotation]:
    """Look into the first files of each folder, since some tools write one for every image."""
    folders = defaultdict(list)
    for path in listing.others:
        if path.lower().endswith(SUFFIXES):
            folders[posixpath.dirname(path), posixpath.splitext(path)[1]].append(path)
    paths = [path for files in folders.values() for path in files[:FILES_IN_A_FOLDER]]
    found = (recognise(listing.root, path) for path in paths[:MOST_FILES])
    return [annotation for annotation in found if annotation]


def recognise(root: Path, path: str) -> Annotation | None:
    text = containers.read_edges(root / path, EDGE_BYTES).decode(errors="replace")
    for candidate in FORMATS:
        if path.lower().endswith(candidate.suffix) and all(re.search(mark, text) for mark in candidate.marks):
            names = re.findall(candidate.class_name, text) if candidate.class_name else []
            return Annotation(path, candidate, {name.casefold() for name in names})
    return None


def refuse_unread(root: Path, annotations: list[Annotation], classes: Collection[str]) -> None:
    """Refuse annotations that were not read, unless they name the same `classes` as the folders."""
    known = {name.casefold() for name in classes}
    for annotation in annotations:
        if not (annotation.classes and annotation.classes <= known):
            raise AnnotationError(
                f"{root / annotation.path} has {annotation.format.name} annotations. {REMEDY}"
            )


def cvat_rows(table: Path, file: IO[str]) -> Iterator[Json]:
    try:
        root = ElementTree.parse(file).getroot()
    except ElementTree.ParseError as error:
        raise AnnotationError(f"{table} is not valid XML: {error}.") from None
    images = root.findall("image")
    if not any(image.find("tag") is not None for image in images):
        raise AnnotationError(f"{table} has no CVAT tags, but only boxes, shapes or nothing. {REMEDY}")
    has_splits = all(image.get("subset", "").lower() in SPLIT_NAMES for image in images)
    for image in images:
        row = _row(image.get("name"), {tag.get("label", "") for tag in image.findall("tag")})
        yield row | {"split": image.get("subset")} if has_splits else row


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and content.keys() >= {"images", "annotations", "categories"}


def coco_rows(table: Path, content: Json) -> list[Json]:
    try:
        names = {category["id"]: category["name"] for category in content["categories"]}
        images = {image["id"]: image for image in content["images"]}
        if len(images) < len(content["images"]) or len(names) < len(content["categories"]):
            raise AnnotationError(f"{table} gives one id to several images or categories. Export it again.")
        labels = defaultdict(set)
        for annotation in content["annotations"]:
            if _marks_a_part(annotation, images[annotation["image_id"]]):
                raise AnnotationError(f"{table} has COCO annotations of boxes or shapes. {REMEDY}")
            labels[annotation["image_id"]].add(names[annotation["category_id"]])
        return [_row(image["file_name"], labels[key]) for key, image in images.items()]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise AnnotationError(f"{table} is not in COCO's format ({type(error).__name__}: {error}).") from None


def _marks_a_part(annotation: Json, image: Json) -> bool:
    if not annotation.get("bbox"):
        return bool(annotation.get("segmentation") or annotation.get("keypoints"))
    _, _, width, height = map(float, annotation["bbox"])
    area = float(image.get("width", "inf")) * float(image.get("height", "inf"))
    return 0 < width * height < WHOLE_IMAGE * area


def label_studio_answers(table: Path, task: Json) -> Json:
    """Return a task's answer to each question. Those marked as ground truth outrank the others."""
    kept = [entry for entry in task["annotations"] if not entry.get("was_cancelled") and entry.get("result")]
    answers = []
    for annotation in [entry for entry in kept if entry.get("ground_truth")] or kept:
        try:
            values = {part["from_name"]: part["value"] for part in annotation["result"] if "value" in part}
            answers.append({name: _answer(value) for name, value in values.items()})
        except (AttributeError, KeyError, TypeError):
            raise MpcacheError(f"{table}: task {task.get('id')} is not as Label Studio exports it.") from None
    agreed = {}
    for name in dict.fromkeys(name for answer in answers for name in answer):
        first, *others = (answer[name] for answer in answers if name in answer)
        agreed[name] = first if all(other == first for other in others) else None
        if agreed[name] is None:
            log.warning("%s: the annotators of task %s disagree on %s.", table, task.get("id"), name)
    return agreed


def _answer(value: Json) -> Any:
    if value.keys() == {"choices"}:
        return {"choices": sorted(value["choices"])}
    return value.get("number", value.get("rating", value))


def _row(path: str | None, labels: set[str]) -> Json:
    """A row as Label Studio writes it, which serves for one label or several."""
    return {"path": path, "label": {"choices": sorted(labels)}}
