"""Optimizer steps whose result does not depend on how the batch is split."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from launcher.errors import LaunchError
from launcher.train import memory
from launcher.train.buffers import Buffers
from launcher.train.context import Context
from launcher.train.feed import Feed
from launcher.train.gradients import Gradients, Votes
from launcher.train.losses import Weight, sum_and_weight
from launcher.train.meter import BusyClock
from launcher.train.randomness import Use, derive, reseed
from launcher.train.reading import Piece, cut

Plateau = torch.optim.lr_scheduler.ReduceLROnPlateau


class Stepper:
    """Runs consecutive steps through one epoch's `order`."""

    def __init__(self, context: Context, feed: Feed, order: np.ndarray, epoch: int, draw: int) -> None:
        self.busy = BusyClock(context.ranks.device)
        self._context = context
        self._feed = feed
        self._order = order
        self._epoch = epoch
        self._draw = draw
        self._gradients = Gradients(context.head, context.ranks)
        self._buffers = Buffers(context.head, context.ranks)
        self._batches: Iterator[Any] | None = None
        self._size = 0  # of the pieces that `_batches` was planned with
        self._gradients.clear()

    def step(self, position: int, vote: Callable[[bool], Votes]) -> tuple[Weight, Weight, Votes]:
        """Train on the batch that starts at `position`. Returns its loss sum and weight over all ranks."""
        context = self._context
        samples = min(context.options.batch_size, len(self._order) - position)
        self.busy.start()
        loss, weight, failure = self._accumulate_until_it_fits(position, samples)
        self.busy.stop()
        context.pulse.beat()
        loss, weight, votes = self._gradients.combine(loss, weight, samples, vote(failure is not None))
        if votes.failed:
            raise memory.one_sample_does_not_fit(context.ranks.gather(failure))
        self._buffers.share()
        # The same seed on every rank, for optimizers that add noise.
        reseed(derive(context.options.seed, Use.UPDATE, self._epoch, position), device=context.ranks.device)
        self._update()
        context.micro_batch.settle()
        return loss, weight, votes

    def drop_stream(self) -> None:
        """It holds the last batch, and refers back to this object."""
        self._batches = None

    def _pieces(self, position: int, size: int) -> list[Piece]:
        batch = self._order[position : position + self._context.options.batch_size]
        return cut(batch[self._context.ranks.share(len(batch))], size, self._draw)

    def _plan(self, position: int) -> tuple[list[Piece], Iterator[Any]]:
        options, ranks = self._context.options, self._context.ranks
        size = min(
            self._feed.piece_size(self._context.micro_batch.size), -(-options.batch_size // ranks.size)
        )
        if self._batches is None or size != self._size:
            starts = range(position, len(self._order), options.batch_size)
            self._batches = self._feed.batches(piece for at in starts for piece in self._pieces(at, size))
            self._size = size
            if size < min(options.batch_size, len(self._order)):
                self._warn_of_batch_norm()
        return self._pieces(position, size), self._batches

    def _accumulate_until_it_fits(self, position: int, samples: int) -> tuple[Weight, Weight, str | None]:
        context = self._context
        self._buffers.remember()
        while True:
            pieces, batches = self._plan(position)
            try:
                return *self._accumulate(pieces, batches, samples), None
            except Exception as error:
                if not memory.is_out_of_memory(error):
                    raise
                reason = str(error)
            # A backward that broke off leaves some gradients with the micro-batch and some without.
            self._gradients.clear()
            self._buffers.roll_back()
            self.drop_stream()
            del batches
            memory.release()
            largest = max(len(piece.indices) for piece in pieces)
            if largest == 1:
                return 0.0, 0.0, reason
            context.micro_batch.shrink(largest)
            context.display.say(
                f"rank {context.ranks.rank}: redoing the step in micro-batches of "
                f"{context.micro_batch.size}, to fit in memory; the effective batch is unchanged",
                any_rank=True,
            )

    def _accumulate(self, pieces: list[Piece], batches: Iterator[Any], samples: int) -> tuple[Weight, Weight]:
        loss: Weight = 0.0
        weight: Weight = 0.0
        for number, piece in enumerate(pieces):
            piece_loss, piece_weight = self._forward_and_backward(piece, next(batches), samples)
            loss, weight = (
                (loss + piece_loss, weight + piece_weight) if number else (piece_loss, piece_weight)
            )
        return loss, weight

    def _forward_and_backward(self, piece: Piece, batch: Any, samples: int) -> tuple[Weight, Weight]:
        context, count = self._context, len(piece.indices)
        seed = derive(context.options.seed, Use.FORWARD, self._epoch, piece.indices[0])
        reseed(seed, device=context.ranks.device)
        sizing: Any = contextlib.nullcontext()
        if not context.micro_batch.settled:
            sizing = context.micro_batch.measuring(count, list(context.head.module.parameters()))
        with sizing, context.precision.autocast():
            result = context.loss(context.head.module, batch)
        loss, weight = sum_and_weight(result, count)
        if loss.requires_grad:
            # Dividing here keeps fp16 gradients in range. The true weight is known only after the exchange.
            scaler = context.precision.scaler
            (scaler.scale(loss) if scaler else loss).backward(_reciprocal(samples, loss.dtype, loss.device))
        return loss.detach(), weight

    def _update(self) -> None:
        context, parameters = self._context, self._gradients.parameters
        optimizer, scaler, scheduler = context.head.optimizer, context.precision.scaler, context.scheduler
        used = any(parameter.grad is not None for parameter in parameters)
        if not used:
            context.display.warn(
                "a step gave no gradient. Is the loss computed from the head, without detach?"
            )
            scaler = None
        if context.options.max_grad_norm and used:
            if scaler:
                scaler.unscale_(optimizer)
            _clip(parameters, context.options.max_grad_norm)
        overflowed = False
        if scaler:
            scale = scaler.get_scale()
            scaler.step(optimizer)
            scaler.update()
            overflowed = scaler.get_scale() < scale
        else:
            optimizer.step()
        if scheduler is not None and not overflowed and not isinstance(scheduler, Plateau):
            scheduler.step()
        self._gradients.clear()

    def _warn_of_batch_norm(self) -> None:
        if (name := self._context.head.batch_norm()) is not None:
            self._context.display.warn(
                f'BatchNorm "{name}" sees one micro-batch at a time, so the result depends on micro_batch '
                "and on the number of GPUs. LayerNorm and GroupNorm do not."
            )


@functools.lru_cache(maxsize=8)
def _reciprocal(number: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.full((), 1 / number, dtype=dtype, device=device)


def _clip(parameters: list[torch.Tensor], limit: float) -> None:
    if any(parameter.grad is not None and parameter.grad.is_sparse for parameter in parameters):
        raise LaunchError("max_grad_norm cannot clip sparse gradients.", "Drop it, or use sparse=False.")
    torch.nn.utils.clip_grad_norm_(parameters, limit)
