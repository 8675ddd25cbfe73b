"""A model with its optimiser: one epoch of training, and validation."""

import copy
import warnings

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..images.preprocessing import height_and_width
from ..measure.step import Batch
from ..weights import ChannelOrder, load_weights
from .checkpoint import RunCheckpoint, run_behind
from .loading.augment import draw_moves
from .loading.batches import BatchLoader, in_batches
from .loss import balancing_weights, loss_sum
from .meter import EpochMeter
from .progress import progress_bar
from .recipes import RECIPES
from .scoring.inference import logits_for
from .settings import RunSettings

_STEM = "features.conv0.weight"


class Trainer:
    def __init__(
        self,
        settings: RunSettings,
        classes: list[str],
        loader: BatchLoader,
        resumed: RunCheckpoint | None,
        channel_order: ChannelOrder | None,
    ) -> None:
        self.settings, self.classes, self.loader = settings, classes, loader
        self.preprocessing, self.recipe = loader.preprocessing, RECIPES[settings.recipe]
        self.ranks = ranks = loader.ranks
        labels = loader.labels["train"]
        self.class_weights = balancing_weights(labels, len(classes)) if settings.balance else None
        self.model = self._build(None if resumed else settings.weights, channel_order)
        self.model.to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.wrapped = self._distribute() if ranks.world_size > 1 else self.model
        self.optimiser = self.recipe.optimiser(
            self.model.parameters(), lr=settings.lr, weight_decay=settings.weight_decay
        )
        self.scaler = torch.GradScaler(ranks.device.type, enabled=settings.precision == "float16")
        if resumed:
            self.model.load_state_dict(resumed.model)
            self.optimiser.load_state_dict(resumed.optimiser)
            self.scaler.load_state_dict(resumed.scaler)

    def _build(self, weights: str | None, channel_order: ChannelOrder | None) -> nn.Module:
        torch.manual_seed(self.settings.seed)
        earlier, channels = run_behind(weights), self.preprocessing.channels
        with warnings.catch_warnings():
            # Whoever fine-tunes on other classes expects a new head.
            warnings.filterwarnings("ignore", "the backbone is loaded")
            model = self.settings.build_model(
                None if earlier else weights,
                channel_order=channel_order,
                num_classes=len(self.classes),
                in_channels=channels,
                drop_rate=self.settings.dropout,
                efficient=self.settings.efficient,
            )
        if self.recipe.reference_model and not weights:
            for module in model.modules():
                if isinstance(module, nn.Conv2d):
                    nn.init.kaiming_normal_(module.weight, mode="fan_out")
        if earlier:
            if earlier.preprocessing.channels < channels:  # A grey stem reads the colours' mean.
                earlier.model[_STEM] = earlier.model[_STEM].repeat(1, channels, 1, 1) / channels
            load_weights(model, earlier.model, backbone_only=earlier.classes != self.classes)
        return model

    def _distribute(self) -> nn.Module:
        wrapped = DistributedDataParallel(self.model)
        if self.settings.sync_bn:  # After wrapping, since DDP refuses these on a CPU.
            nn.SyncBatchNorm.convert_sync_batchnorm(self.model)
        # DDP regroups the gradients after its first step, which changes how their sums round. A
        # step that is thrown away makes a resumed run round as an unbroken one does.
        state, size = (
            copy.deepcopy(self.model.state_dict()),
            height_and_width(self.preprocessing.size),
        )
        images = torch.randn(2, self.preprocessing.channels, *size, device=self.ranks.device)
        labels = images.new_zeros(2, dtype=torch.long)
        self._logits(wrapped, images, labels).sum().backward()
        self.model.zero_grad()
        self.model.load_state_dict(state)
        return wrapped

    def _logits(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        return Batch(images, labels, self.settings.precision).forward(model).float()

    def train_epoch(self, epoch: int) -> EpochMeter:
        """Epochs count from 1. Each is seeded afresh, so a checkpoint needs no random state."""
        settings, ranks, count = self.settings, self.ranks, len(self.loader.labels["train"])
        random = np.random.default_rng([settings.seed, epoch])
        # BatchNorm may need two images in each process.
        batches = in_batches(random.permutation(count), settings.batch_size, 2 * ranks.world_size)
        kind = settings.augment_with
        moves = draw_moves(count, settings.image_size, kind, random) if settings.augment else None
        torch.manual_seed(int(random.integers(2**32)) + ranks.rank)
        loaded = self.loader.load("train", batches, moves, kind)

        self.wrapped.train()
        meter = EpochMeter([len(batch) for batch in batches], ranks)
        title = f"Epoch {epoch}/{settings.epochs}"
        with progress_bar(title, len(batches), ranks.is_rank0, meter.status) as advance:
            for step, (images, labels, _) in enumerate(loaded):
                # Taken at the middle of the step, so that no step has a rate of zero.
                done = (epoch - 1 + (step + 0.5) / len(batches)) / settings.epochs
                meter.add(self._step(images, labels, len(batches[step]), done))
                advance()
        return meter

    def _step(self, images: Tensor, labels: Tensor, whole_batch: int, done: float) -> Tensor:
        for group in self.optimiser.param_groups:
            group["lr"] = self.settings.lr * self.recipe.schedule(done)
        logits = self._logits(self.wrapped, images, labels)
        loss = loss_sum(logits, labels, self.settings.label_smoothing, self.class_weights)
        # DDP averages over processes, whose shares may differ in size.
        self.scaler.scale(loss * (self.ranks.world_size / whole_batch)).backward()
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        return loss

    def logits_for(self, split: str) -> Tensor:
        # Rank 0's running stats are the ones that are saved.
        self.ranks.broadcast_buffers(self.model)
        batch_size, precision = self.settings.batch_size, self.settings.precision
        return logits_for(self.model, self.loader, split, len(self.classes), batch_size, precision)

    def weights(self) -> dict[str, Tensor]:
        """A copy on the CPU, in the usual layout, which the likes of safetensors need."""
        weights = self.model.state_dict()
        for name, tensor in weights.items():
            weights[name] = tensor.cpu().clone(memory_format=torch.contiguous_format)
        return weights
