"""Finds the fastest recipe whose output agrees with the plain one.

Nothing is timed. The candidates stand in the order that benchmarks/encoders.py measured, so two runs
on the same data and hardware choose alike, and so reach the same weights.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from launcher.train.frozen import Frozen
from launcher.train.memory import is_out_of_memory
from launcher.train.precision import HALF
from launcher.train.tuning import batches
from launcher.train.tuning.batches import Fields, Piece
from launcher.train.tuning.folding import can_fold
from launcher.train.tuning.recipe import Arithmetic, Convolutions, Recipe
from launcher.train.tuning.runner import Runner

PROBE_ROWS = 4
# Largest accepted distance of any sample's feature from the plain one, relative to its length.
HALF_TOLERANCE = 0.08
TRIM_TOLERANCE = 0.02  # for a module that is in half precision already
CUDA_TOLERANCE = 5e-3  # cuDNN's float32 convolutions are TF32 by default
FLOAT32_TOLERANCE = 1e-4


class Search:
    def __init__(self, frozen: Frozen, device: torch.device, precision: str, fields: Fields) -> None:
        self._frozen = frozen
        self._device = device
        self._plain = Recipe(precision)
        rows = batches.count_rows(fields)
        self._probe = batches.take(fields, Piece(list(range(min(rows, PROBE_ROWS))))) if rows else fields

    def best(self) -> Runner:
        reference = self._reference()
        expected = self._run(reference, self._probe)
        if expected.dtype == torch.float64:  # asked for to be exact, not fast
            return reference
        base = self._batch_recipe(reference, expected)
        as_given = reference.recipe
        del reference  # a large encoder may not fit on the device twice
        for arithmetic in self._arithmetics():
            for convolutions in self._convolutions(arithmetic):
                recipe = replace(base, arithmetic=arithmetic, convolutions=convolutions)
                if runner := self._verified(recipe, expected):
                    return runner
        return Runner(self._frozen, self._device, as_given)

    def _reference(self) -> Runner:
        """The module as given; under autocast if it is in half precision and its inputs may not be."""
        half = self._plain.precision in HALF and any(
            p.dtype in HALF.values() for p in self._frozen.parameters()
        )
        return Runner(
            self._frozen, self._device, replace(self._plain, arithmetic="autocast" if half else "plain")
        )

    def _arithmetics(self) -> list[Arithmetic]:
        if self._plain.precision not in HALF:
            return ["plain"]
        has_tf32 = self._device.type == "cuda" and torch.cuda.get_device_capability(self._device)[0] >= 8
        return ["half", "autocast", "tf32", "plain"] if has_tf32 else ["half", "autocast", "plain"]

    def _convolutions(self, arithmetic: Arithmetic) -> list[Convolutions]:
        if not any(isinstance(part, nn.Conv2d) for part in self._frozen.modules()):
            return ["plain"]
        if not can_fold(self._frozen.module):
            return ["channels_last", "plain"]
        levels: list[Convolutions] = ["fused", "folded", "channels_last", "plain"]
        if arithmetic == "autocast":  # which does not cast for the fused kernels
            levels.remove("fused")
        if self._device.type == "cuda":  # where adding a bias on its own takes longer than BatchNorm did
            levels.remove("folded")
        return levels

    def _batch_recipe(self, reference: Runner, expected: torch.Tensor) -> Recipe:
        """What may be done to a batch. Checked in the module's own precision, where a small effect shows."""
        recipe = reference.recipe
        rows = batches.count_rows(self._probe)
        if not rows or expected.shape[:1] != (rows,):
            return recipe
        names = self._frozen.inputs if isinstance(self._frozen.inputs, Mapping) else {}
        mask = batches.find_mask(self._probe, {field: name for name, field in names.items()})
        if mask and self._trimming_agrees(reference, mask, expected):
            return replace(recipe, split=True, mask=mask, shape=tuple(expected.shape[1:]))
        return replace(recipe, split=True)

    def _trimming_agrees(self, reference: Runner, mask: str, expected: torch.Tensor) -> bool:
        lengths, width = batches.lengths(self._probe[mask]), self._probe[mask].shape[1]
        length = min(lengths)
        row = lengths.index(length)
        padded, wanted = batches.take(self._probe, Piece([row])), expected[row : row + 1]
        if length > width // 2:  # too little padding to show an effect, so call half of this row padding
            length = width // 2
            padded[mask] = padded[mask].clone()
            padded[mask][:, length:] = 0
            if (made := self._attempt(reference, padded)) is None:
                return False
            wanted = made
        trimmed = self._attempt(reference, batches.take(padded, Piece([0], length), mask))
        return _difference(trimmed, wanted) <= min(
            self._tolerance(reference.recipe, expected), TRIM_TOLERANCE
        )

    def _verified(self, recipe: Recipe, expected: torch.Tensor) -> Runner | None:
        try:
            runner = Runner(self._frozen, self._device, recipe)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None
        difference = _difference(self._attempt(runner, self._probe), expected)
        if not difference <= self._tolerance(recipe, expected):
            return None
        runner.recipe = replace(recipe, difference=float(f"{difference:.2g}"))
        return runner

    def _tolerance(self, recipe: Recipe, expected: torch.Tensor) -> float:
        if recipe.arithmetic != "plain" or expected.dtype in HALF.values():
            return HALF_TOLERANCE
        return CUDA_TOLERANCE if self._device.type == "cuda" else FLOAT32_TOLERANCE

    def _attempt(self, runner: Runner, fields: Fields) -> torch.Tensor | None:
        """None if the encoder cannot run this way. Running out of memory says nothing about that."""
        try:
            return self._run(runner, fields)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None

    def _run(self, runner: Runner, fields: Fields) -> torch.Tensor:
        """Leaves no trace, even of an encoder that draws random numbers or writes to its input."""
        own = {k: v.clone() if isinstance(v, torch.Tensor) else copy.deepcopy(v) for k, v in fields.items()}
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            return runner(own)


def _difference(got: torch.Tensor | None, expected: torch.Tensor) -> float:
    """The worst sample's relative distance; NaN or infinite if they cannot be compared."""
    if got is None or got.shape != expected.shape:
        return math.inf
    if not expected.is_floating_point():  # codes and labels are right or wrong
        return 0.0 if torch.equal(got, expected) else math.inf
    got, expected = (torch.atleast_1d(t).cpu().double().unsqueeze(-1).flatten(1) for t in (got, expected))
    return float(((got - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)).max())
