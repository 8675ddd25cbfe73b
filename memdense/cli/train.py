"""`memdense train`: its options and their defaults."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Option

from .._utils.geometry import per_axis
from ..images.preprocessing import Resize, Size
from ..measure.step import Precision
from ..models import ModelSpec
from ..training.checkpoint import RunCheckpoint, read_checkpoint, run_behind
from ..training.data.folders.format1 import read_as_before
from ..training.data.options import DATA_SET_SIZES, DataOptions, Layout
from ..training.distributed import join_ranks
from ..training.recipes import RECIPES, AugmentWith, RecipeName
from ..training.settings import RunSettings, weights_path
from ..weights.channel_order import ChannelOrder, UnknownOrderError
from ..weights.files import checkpoint_at
from .data_options import (
    GroupByOption,
    ImageColumnOption,
    ImagesOption,
    LabelsOption,
    UncertainOption,
    WorkersOption,
    usual_workers,
)
from .shapes import parse_size
from .shared import MODEL_NAMES, DeviceOption, GrowthRateOption, reporting_errors


def train_command(
    data: Annotated[
        str,
        typer.Argument(
            help="A folder of class folders, or with train/ and val/; a CSV table of labels; or "
            "cifar10, cifar100 or fashion-mnist."
        ),
    ],
    out: Annotated[Path, Option(file_okay=False, help="For the checkpoint, metrics and curves.")],
    data_dir: Annotated[
        str | None, Option(metavar="DIR", help="Where a named data set is.")
    ] = None,
    val: Annotated[
        str | None,
        Option(metavar="PATH", help="The validation table or folder. Default: DATA/val."),
    ] = None,
    test: Annotated[
        str | None, Option(metavar="PATH", help="The test table or folder. Default: DATA/test.")
    ] = None,
    images: ImagesOption = None,
    labels: LabelsOption = None,
    image_column: ImageColumnOption = None,
    group_by: GroupByOption = None,
    uncertain: UncertainOption = None,
    layout: Annotated[
        Layout, Option(metavar="NAME", help="auto, classes (CLASS/) or groups (PATIENT/CLASS/).")
    ] = "auto",
    keep_masks: Annotated[
        bool, Option("--keep-masks", help="Also train on files that seem to be masks.")
    ] = False,
    skip_conflicts: Annotated[
        bool, Option("--skip-conflicts", help="Leave out images that are in several classes.")
    ] = False,
    model: Annotated[
        str | None, Option(help=f"{MODEL_NAMES} Default: 121, or that of the run in --weights.")
    ] = None,
    growth_rate: GrowthRateOption = None,
    weights: Annotated[
        str | None, Option(help="To fine-tune: imagenet, a file or a run's folder.")
    ] = None,
    channel_order: Annotated[
        ChannelOrder | None,
        Option(help="For a --weights file with names of its own. new_first is cat([new, x])."),
    ] = None,
    efficient: Annotated[bool, Option("--efficient/--plain", help="Plain saves no memory.")] = True,
    dropout: Annotated[float, Option(min=0, max=0.99, help="On each layer's new channels.")] = 0,
    recipe: Annotated[RecipeName, Option(help="paper is the paper's CIFAR set-up.")] = "adamw",
    epochs: Annotated[int | None, Option(min=1, help="Default: 30; 300 for paper.")] = None,
    image_size: Annotated[
        str | None,
        Option(metavar="N|HxW", help="Default: 224; for bc and basic 32, or the data set's own."),
    ] = None,
    resize: Annotated[
        Resize | None, Option(help="Default: pad. Only crop loses a part of the image.")
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Over all processes together.")] = 64,
    lr: Annotated[
        float | None, Option(min=0, help="The highest rate. Default: 0.001; 0.1 for paper.")
    ] = None,
    weight_decay: Annotated[float, Option(min=0, help="On all parameters.")] = 1e-4,
    label_smoothing: Annotated[
        float | None,
        Option(min=0, max=1, help="Default: 0.1; 0 for paper, or with several labels."),
    ] = None,
    augment: Annotated[
        bool | None,
        Option("--augment/--no-augment", help="Shift and mirror. Default: off; on for paper."),
    ] = None,
    augment_with: Annotated[
        AugmentWith | None,
        Option(help="Augment, and do this besides shifting. rotate keeps left and right."),
    ] = None,
    balance: Annotated[
        bool, Option("--balance", help="Weight the loss, so that rare classes count as much.")
    ] = False,
    seed: Annotated[
        int | None,
        Option(min=0, max=2**63 - 1, help="Default: 0, or that of the run in --weights."),
    ] = None,
    precision: Annotated[
        Precision | None, Option(help="16 bits mean autocast. Default: 16 bits on CUDA.")
    ] = None,
    device: DeviceOption = "auto",
    workers: WorkersOption = None,
    cache: Annotated[
        bool, Option("--cache", help="Keep the resized images in a file in --out during the run.")
    ] = False,
    sync_bn: Annotated[bool, Option("--sync-bn", help="SyncBatchNorm, under torchrun.")] = False,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint in --out.")] = False,
) -> None:
    """Train a DenseNet on a folder of images, a table of labels or a public data set.

    Under torchrun it uses all the processes. Exits with 2 if the run cannot go on.
    """
    # The process group ends after an error is printed, since ending it may block.
    with ExitStack() as group, reporting_errors("Lower --batch-size or --image-size."):
        ranks = group.enter_context(join_ranks(device))
        # Imported here, since the other commands work without the train extra.
        from ..training.data.source import read_data
        from ..training.run import train

        if augment_with and augment is False:
            raise ValueError("--augment-with and --no-augment contradict each other")
        if path := weights_path(weights):
            path = checkpoint_at(path.expanduser()).resolve()
            weights = str(path)
        size = _parse_size(image_size) if image_size is not None else None
        stored = checkpoint_at(out)
        resumed = read_checkpoint(stored) if resume and stored.is_file() else None
        # A resumed run needs no --weights file, and has its own copy of what it took from one.
        earlier = resumed if path and not path.is_file() else run_behind(weights)
        if channel_order and not resumed and (earlier or not path):
            raise ValueError("--channel-order is for a --weights file that another program wrote")
        if earlier:
            model = model or earlier.settings.model
            growth_rate = growth_rate or earlier.settings.growth_rate
            size = size or earlier.settings.image_size
            seed = earlier.settings.seed if seed is None else seed
        resize = resize or _inherited_resize(resumed, earlier)
        network, usual = ModelSpec.parse(model or "121", growth_rate), RECIPES[recipe]
        if built_before := resumed or earlier:
            stem_channels = built_before.settings.stem_channels
        else:
            stem_channels = (
                _reference_stem(network) if usual.reference_model and not weights else None
            )
        own_size = DATA_SET_SIZES.get(data) if network.family != "imagenet" else None
        settings = RunSettings(
            model=network.name,
            growth_rate=growth_rate,
            weights=weights,
            efficient=efficient,
            dropout=dropout,
            recipe=recipe,
            epochs=epochs or usual.epochs,
            image_size=size or own_size or network.usual_size,
            resize=resize or ("crop" if recipe == "paper" and data in DATA_SET_SIZES else "pad"),
            batch_size=batch_size,
            lr=usual.lr if lr is None else lr,
            weight_decay=weight_decay,
            label_smoothing=usual.label_smoothing if label_smoothing is None else label_smoothing,
            augment=bool(augment_with) or (usual.augment if augment is None else augment),
            augment_with=augment_with or "mirror",
            balance=balance,
            seed=seed or 0,
            precision=precision or _usual_precision(ranks.device),
            device=ranks.device.type,
            sync_bn=sync_bn,
            processes=ranks.world_size,
            stem_channels=stem_channels,
        )
        settings.check()
        options = DataOptions(
            data=data,
            data_dir=data_dir,
            val=val,
            test=test,
            layout=layout,
            keep_masks=keep_masks,
            skip_conflicts=skip_conflicts,
            images=images,
            labels=labels,
            image_column=image_column,
            group_by=group_by,
            uncertain=uncertain or "ignore",
        )
        if resumed and resumed.trained_on is None and options.kind == "folders":
            found = read_as_before(Path(data), resumed)
        else:
            found = read_data(options, out)
        if found.multi_label and label_smoothing is None:
            # It would put a floor under the probability of every rare finding.
            settings = settings._replace(label_smoothing=0)
        if workers is None:
            # With images in memory, they would only take cores from a model on the CPU.
            is_idle = data in DATA_SET_SIZES and ranks.device.type == "cpu"
            workers = 0 if is_idle else usual_workers()
        try:
            train(settings, found, options, out, ranks, workers, resume, cache, channel_order)
        except UnknownOrderError as error:
            raise ValueError(
                f"{weights} has names of its own, and they cannot show in which order its layers "
                "concatenate. If its code has torch.cat([x, new], 1), add --channel-order "
                "input_first, and for torch.cat([new, x], 1) add --channel-order new_first"
            ) from error
        except KeyboardInterrupt:
            typer.echo("\nStopped. Add --resume to go on after the last finished epoch.", err=True)
            raise


def _parse_size(text: str) -> Size:
    height, width = per_axis(parse_size("--image-size", text, most_axes=2), 2)
    return height if height == width else (height, width)


def _inherited_resize(
    resumed: RunCheckpoint | None, earlier: RunCheckpoint | None
) -> Resize | None:
    if resumed:
        return resumed.settings.resize
    # Format 1 had no choice but to crop, so a new run does not take that over.
    return earlier.settings.resize if earlier and earlier.trained_on is not None else None


def _reference_stem(network: ModelSpec) -> int | None:
    """Twice the growth rate. At their own growth rates only the basic models have another stem."""
    if network.growth_rate:
        return 2 * network.growth_rate
    return 24 if network.family == "basic" else None


def _usual_precision(device: torch.device) -> Precision:
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
