"""A training run from its start, or from its last checkpoint, to its end."""

import math
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import typer

from ..images.preprocessing import Preprocessing, height_and_width
from ..weights import ChannelOrder
from .checkpoint import RunCheckpoint, read_best, run_behind
from .data.options import DataOptions
from .data.scan import scan
from .data.splits import Data, classes_of, some_of
from .data.survey import Survey, name_hashes, survey
from .distributed import DistContext
from .loading.batches import BatchLoader
from .loading.cache import cache_in
from .loss import loss_sum
from .meter import peak_memory_mb
from .output import RunFolder
from .scoring.inference import predictions_of
from .scoring.scores import describe
from .settings import RunSettings, weights_path
from .trainer import Trainer

_EPOCH_LINE = (
    "Epoch {epoch}: train loss {train_loss:.4f}, val loss {val_loss:.4f}, val {scores}, "
    "{images_per_second:,.0f} images/s, peak {peak_memory_mb:,.0f} MB"
)


def train(
    settings: RunSettings,
    data: Data,
    options: DataOptions,
    out: Path,
    ranks: DistContext,
    workers: int,
    resume: bool,
    cache: bool,
    channel_order: ChannelOrder | None,
) -> None:
    """`options` are those that `data` was read with. `channel_order` is that of `--weights`."""

    def say(line: str) -> None:
        if ranks.is_rank0:
            typer.echo(line)

    with RunFolder(out) as folder:
        resumed = ranks.from_rank0(lambda: folder.claim(resume))
        if resumed:
            _refuse_changes(out, settings.changes_since(resumed.settings))
        elif (weights := weights_path(settings.weights)) and not weights.is_file():
            raise FileNotFoundError(f"--weights {weights} is neither imagenet nor a file")
        draft = resumed.preprocessing.draft if resumed else True
        geometry = Preprocessing(settings.image_size, resize=settings.resize, draft=draft)
        writer = folder.enter_context(cache_in(out)) if cache else None
        found = survey(
            data,
            scan([data.train, data.val, data.test], geometry, ranks, max(workers, 1), writer),
            geometry,
            settings.seed,
            earlier=resumed or run_behind(settings.weights),
            skip_conflicts=options.skip_conflicts,
        )
        data = found.data
        if len(data.train.labels) < ranks.world_size:
            raise ValueError(
                f"there are fewer training images than the {ranks.world_size} processes"
            )
        for line in (*_description(settings, data), *data.notes):
            say(line)

        run = best = _start(settings, found, options)
        if resumed:
            _refuse_changes(out, _changed_images(found, resumed))
            # The data may have moved.
            run = resumed._replace(data=resumed.data and run.data, validated_on=run.validated_on)
            say(f"Resuming after epoch {len(run.metrics)} of {settings.epochs}.")
            if ranks.is_rank0 and resumed.data and resumed.data.test != options.absolute().test:
                folder.save(run)  # `evaluate` needs it, and no epoch may be left to save it.
            elif ranks.is_rank0:  # The run may have died between its checkpoint and these.
                folder.write_reports(resumed)
            best = ranks.from_rank0(lambda: read_best(out)[1]) if data.test.labels else run
        elif resume:
            say(f"{out} has no checkpoint yet, so the run starts from its first epoch.")

        # Or a resumed run would round otherwise than an unbroken one.
        torch.backends.cudnn.deterministic = True
        cached = writer.finish(ranks) if writer else None
        loader = BatchLoader(data.splits, run.preprocessing, ranks, workers, cached)
        trainer = Trainer(settings, data.classes, loader, resumed, channel_order)
        for epoch in range(len(run.metrics) + 1, settings.epochs + 1):
            run, line = _run_epoch(trainer, run, epoch)
            best = run if run.best_epoch == epoch else best
            if ranks.is_rank0:
                folder.save(run)
            say(line)
        if data.test.labels:
            trainer.model.load_state_dict(best.model)
            scores = predictions_of(trainer.logits_for("test"), loader.labels["test"]).summary()
            say(f"Test, with the weights of epoch {len(best.metrics)}: {describe(scores)}")
        kept = f". Its best epoch is {run.best_epoch}" if run.best_epoch else ""
        say(f"The run is complete, in {out}{kept}")


def _start(settings: RunSettings, found: Survey, options: DataOptions) -> RunCheckpoint:
    """A run before its first epoch, which gives it weights."""
    data = found.data
    return RunCheckpoint(
        model={},
        optimiser={},
        scaler={},
        settings=settings,
        classes=data.classes,
        multi_label=data.multi_label,
        preprocessing=found.preprocessing,
        data=options.absolute(),
        validated_on=torch.tensor(name_hashes(data.val, data), dtype=torch.int64),
        checksums=found.checksums,
        trained_on=torch.tensor(sorted(found.trained_on), dtype=torch.int64),
        metrics=[],
        curve=[],
    )


def _run_epoch(trainer: Trainer, run: RunCheckpoint, epoch: int) -> tuple[RunCheckpoint, str]:
    """The run after this epoch, and the line to print."""
    start = time.perf_counter()
    train_loss, rate, points = trainer.train_epoch(epoch).finish()
    logits, labels = trainer.logits_for("val"), trainer.loader.labels["val"]
    val_loss = loss_sum(logits.double(), labels).item() / len(labels)
    if not (math.isfinite(train_loss) and logits.isfinite().all()):
        raise ValueError(
            f"the loss is no longer finite, so epoch {epoch} was not saved. Try a lower --lr"
        )
    scores = predictions_of(logits, labels).summary()
    figures: dict[str, Any] = {
        "epoch": epoch,
        "train_loss": train_loss,
        "val_loss": val_loss,
        **{f"val_{name}": score for name, score in scores.items()},
        "lr": trainer.optimiser.param_groups[0]["lr"],
        "seconds": round(time.perf_counter() - start, 2),
        "images_per_second": round(rate, 1),
        "peak_memory_mb": round(peak_memory_mb(trainer.ranks.device), 1),
    }
    run = run._replace(
        model=trainer.weights(),
        optimiser=trainer.optimiser.state_dict(),
        scaler=trainer.scaler.state_dict(),
        metrics=[*run.metrics, figures],
        curve=run.curve + [(epoch - 1 + done, loss) for done, loss in points],
    )
    return run, _EPOCH_LINE.format(**figures, scores=describe(scores))


def _description(settings: RunSettings, data: Data) -> list[str]:
    height, width = height_and_width(settings.image_size)
    counts = {
        name: Counter(index for label in split.labels for index in classes_of(label))
        for name, split in data.splits.items()
    }
    kind = "labels, each with its own sigmoid" if data.multi_label else "classes"
    tests = f", and {len(data.test.labels):,} to test" if data.test.labels else ""
    return [
        f"{settings.network.title}, {'efficient' if settings.efficient else 'plain'}, "
        f"{height}x{width} px ({settings.resize}), {settings.precision}, "
        f"{settings.processes} x {settings.device}",
        f"{len(data.classes):,} {kind}, {len(data.train.labels):,} training and "
        f"{len(data.val.labels):,} validation images{tests}",
        "".join(f"{name:>9}" for name in counts) + "  class",
        *(
            "".join(f"{count[index]:9,}" for count in counts.values()) + f"  {name}"
            for index, name in enumerate(data.classes)
        ),
    ]


def _changed_images(found: Survey, resumed: RunCheckpoint) -> list[str]:
    changed = sorted({name for name, _ in found.checksums.items() ^ resumed.checksums.items()})
    labels = ", or their labels have" if found.data.is_table else ""
    return [f"the images of {some_of(changed)} have changed{labels}"] if changed else []


def _refuse_changes(out: Path, changes: list[str]) -> None:
    if changes:
        raise ValueError(
            f"{out} cannot be resumed: {'; '.join(changes)}. Undo that, or start a run from its "
            "weights with --weights and another --out"
        )
