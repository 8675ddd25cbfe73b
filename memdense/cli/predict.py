"""`memdense predict`: its options and its output."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ..catalog import Network
from ..images import find_images
from ..machine import find_device
from ..training.classifier import Classifier
from .shared import CANNOT_RUN, DeviceOption, print_error, reporting_errors


def predict_command(
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    weights: Annotated[
        str,
        typer.Option("--weights", "--run", help="imagenet, or a run's folder or checkpoint."),
    ] = "imagenet",
    model: Annotated[
        str | None, typer.Option(help="For imagenet: 121 (the default), 161, 169 or 201.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to print.")] = 5,
    device: DeviceOption = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line per image.")] = False,
) -> None:
    """Print the likeliest classes of each image.

    An unreadable image is reported, the rest are still done, and the exit code is 2.
    """
    with reporting_errors("Use --device cpu."):
        paths = [
            path for each in images for path in (find_images(each) if each.is_dir() else [each])
        ]
        target = find_device(device)
        if weights == "imagenet":
            classifier = Classifier.from_imagenet(Network.parse(model or "121"))
        elif model:
            raise ValueError("a run knows its own model: leave out --model")
        else:
            classifier = Classifier.from_run(Path(weights))
        classifier.model.to(target)

    failed = False
    for path in paths:
        try:
            classes = classifier.top_classes(path, top)
        except (OSError, ValueError) as error:
            print_error(error)
            failed = True
        else:
            typer.echo(_as_json(path, classes) if as_json else _as_text(path, classes))
    if failed:
        raise typer.Exit(CANNOT_RUN)


def _as_json(path: Path, classes: list[tuple[str, float]]) -> str:
    top = [{"class": name, "probability": probability} for name, probability in classes]
    return json.dumps({"image": str(path), "top": top})


def _as_text(path: Path, classes: list[tuple[str, float]]) -> str:
    lines = (f"{probability:8.1%}  {name}" for name, probability in classes)
    return "\n".join([typer.format_filename(path), *lines])
