"""One call of `fit`: epochs, evaluations, checkpoints, and stopping when asked."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from launcher import job
from launcher.errors import LaunchError
from launcher.metrics import Metric
from launcher.train.context import Context
from launcher.train.evaluation import evaluate
from launcher.train.feed import Feed
from launcher.train.gradients import Votes
from launcher.train.lifecycle import Interrupted
from launcher.train.meter import Meter, Reading, mean
from launcher.train.options import goal_score
from launcher.train.randomness import Use, derive, permutation, reseed
from launcher.train.reporting import in_words
from launcher.train.resuming import Keeper, Standing
from launcher.train.stepping import Plateau, Stepper
from launcher.units import plural


@dataclass(frozen=True)
class Schedule:
    epochs: int
    earlier_epochs: int  # of this Trainer's earlier fits, so that fit(epochs=1) in a loop shuffles anew
    eval_every: int | None
    goal: Metric | None
    on_epoch: Callable[[dict[str, Any]], Any] | None


class Fit:
    def __init__(self, context: Context, schedule: Schedule, train: Feed, val: Feed | None) -> None:
        self._context = context
        self._schedule = schedule
        self._train = train
        self._val = val
        self._steps = schedule.epochs * -(-train.length // context.options.batch_size)
        self._keeper = Keeper(context, train.length, schedule.goal)
        self.standing = self._keeper.restore() or Standing()
        train.live = self.standing.live
        self._started = self._saved = time.monotonic()
        self._row_due = self._started

    def run(self) -> None:
        context, standing = self._context, self.standing
        context.reporter.start_fit(trained=standing.step, evaluated=standing.step - standing.scores_owed)
        if self._finished():
            context.display.say(f"This fit has already finished. Its result is from {self._keeper.folder}.")
        else:
            self._announce()
            try:
                with context.head.mode(training=True):
                    while not self._finished():
                        self._advance()
            except Interrupted:
                self._save_before_leaving()
                raise
            self._save()
        if standing.best_weights is not None:
            context.head.load(standing.best_weights)
        self._show_position("done", seconds_left=0)

    def _finished(self) -> bool:
        return self.standing.halted or self.standing.epoch >= self._schedule.epochs

    def _advance(self) -> None:
        if self.standing.scores_owed:
            self._score()
        elif self.standing.position == self._train.length:
            self._end_epoch()
        else:
            self._train_until_scores_are_owed()

    def _train_until_scores_are_owed(self) -> None:
        context, standing, length = self._context, self.standing, self._train.length
        options, every = context.options, self._schedule.eval_every
        epoch = self._schedule.earlier_epochs + standing.epoch
        draw = self._train.prepare(epoch, fresh=standing.position == 0)
        order = (
            permutation(length, derive(options.seed, Use.ORDER, epoch))
            if options.shuffle
            else np.arange(length)
        )
        stepper = Stepper(context, self._train, order, epoch, draw)
        meter = Meter(context.loader, standing.loss_sum, standing.loss_weight)
        recorded = shown = meter.read()
        while not standing.scores_owed:
            loss, weight, votes = stepper.step(standing.position, self._vote)
            samples = min(options.batch_size, length - standing.position)
            meter.add(loss, weight, samples)
            standing.position += samples
            standing.step += 1
            standing.scores_owed = standing.position == length or bool(every and standing.step % every == 0)
            if votes.report or votes.stop or votes.save or standing.scores_owed:
                recorded = self._record(meter.read(), recorded, stepper)
            if context.reporter.progress_due() or standing.step == self._steps:
                shown = self._show_pace(meter.read(), shown)
            if votes.stop and standing.step < self._steps:
                raise Interrupted
            if votes.save:
                self._save()
        stepper.drop_stream()

    def _vote(self, failed: bool) -> Votes:
        """Clocks differ between ranks, so whatever depends on one is put to the vote."""
        now = time.monotonic()
        save = now - self._saved >= self._context.options.checkpoint_every_s
        return Votes(failed, job.stop_requested(), save, report=now >= self._row_due)

    def _record(self, reading: Reading, earlier: Reading, stepper: Stepper) -> Reading:
        context, standing = self._context, self.standing
        standing.loss_sum, standing.loss_weight = reading.loss, reading.weight
        row = reading.since(earlier) | {"lr": float(context.head.optimizer.param_groups[0].get("lr") or 0)}
        row["rank_busy_s"] = context.ranks.gather_numbers(stepper.busy.take_mean())
        context.reporter.record("train", row, epoch=standing.epoch + 1, step=standing.step)
        if not math.isfinite(reading.loss):
            context.display.warn("the loss is not finite. Try a lower learning rate, or max_grad_norm=1.0.")
        now = time.monotonic()
        self._row_due = now + min(max((now - self._started) / 100, 2), 60)
        return reading

    def _show_pace(self, reading: Reading, earlier: Reading) -> Reading:
        pace = reading.since(earlier)
        left = (self._schedule.epochs - self.standing.epoch) * self._train.length - self.standing.position
        rate = pace["samples_per_s"]
        self._show_position("train", loss=pace["loss"], samples_per_s=rate, seconds_left=left / rate)
        return reading

    def _show_position(self, phase: str, **more: float | None) -> None:
        standing, epochs = self.standing, self._schedule.epochs
        epoch = standing.epoch + (phase != "done")
        self._context.reporter.training(
            phase, epoch=epoch, epochs=epochs, step=standing.step, steps=self._steps, **more
        )

    def _score(self) -> None:
        context, standing = self._context, self.standing
        position = {"epoch": standing.epoch + 1, "step": standing.step}
        row: dict[str, Any] = {"loss": mean(standing.loss_sum, standing.loss_weight)}
        scores = row
        if self._val is not None:
            scores = evaluate(context, self._val)
            context.reporter.record("val", scores, **position)
            row = row | {"val_loss" if name == "loss" else name: value for name, value in scores.items()}
        goal = self._schedule.goal
        score = goal_score(goal, scores) if goal else scores["loss"]
        improved = goal is not None and goal.improves(score, standing.best_score)
        if improved:
            standing.best_score, standing.best_weights = score, context.head.copy_of_state()
        if isinstance(context.scheduler, Plateau):
            lower_is_better = context.scheduler.mode == "min"
            context.scheduler.step(scores["loss"] if lower_is_better and goal and goal.maximise else score)
        standing.history.append(position | row | position)
        standing.loss_sum = standing.loss_weight = 0.0
        standing.scores_owed = False
        where = f"epoch {standing.epoch + 1}/{self._schedule.epochs}  step {standing.step:,}/{self._steps:,}"
        context.display.say(f"{where}  {in_words(row)}{'  (best)' if improved else ''}")

    def _end_epoch(self) -> None:
        context, standing = self._context, self.standing
        if self._schedule.on_epoch is not None:
            context.loader.restart()  # running workers would not see a change to the dataset
            reseed(derive(context.options.seed, Use.CALLBACK, standing.epoch), device=context.ranks.device)
            with context.pulse.paused():
                answer = self._schedule.on_epoch(dict(standing.history[-1]))
                standing.halted = context.ranks.any(bool(answer))
            context.head.resume_training()
        standing.epoch += 1
        standing.position = 0

    def _announce(self) -> None:
        context, standing = self._context, self.standing
        where = plural(context.ranks.size, "GPU" if context.ranks.device.type == "cuda" else "CPU rank")
        context.display.say(
            f"Training on {where}: {plural(self._train.length, 'sample')}, "
            f"batch {context.options.batch_size:,}, {plural(self._steps, 'step')}, "
            f"precision {context.precision.encoders}. Files go to {context.folder}."
        )
        if standing.step:
            context.display.say(f"Resuming after step {standing.step:,}, from {self._keeper.folder}.")
        self._show_position("train")

    def _save(self) -> None:
        if problem := self._keeper.save(self.standing):
            self._context.display.warn(f"{problem}. Earlier checkpoints are intact, and training goes on.")
        self._saved = time.monotonic()

    def _save_before_leaving(self) -> None:
        if problem := self._keeper.save(self.standing):
            raise LaunchError(
                f"Asked to stop, but {problem}.",
                "Earlier checkpoints are intact. Free some space, then resume.",
            ) from None
        hint = "" if job.run_dir() else f' To go on, run the script again with dir="{self._context.folder}".'
        self._context.display.say(f"Asked to stop: saved after step {self.standing.step:,}.{hint}")
