"""Runs an encoder by one recipe."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from launcher.errors import LaunchError
from launcher.train.frozen import Frozen
from launcher.train.precision import HALF
from launcher.train.tensors import map_tensors, to_device
from launcher.train.tuning import batches
from launcher.train.tuning.batches import Fields
from launcher.train.tuning.recipe import Recipe
from launcher.train.tuning.weights import in_layout, stand_ins_for


class Runner:
    def __init__(self, frozen: Frozen, device: torch.device, recipe: Recipe) -> None:
        self.recipe = recipe
        self._frozen = frozen
        self._device = device
        frozen.eval()  # before it is traced
        self._stand_ins = stand_ins_for(frozen, device, recipe)

    def __call__(self, fields: Fields) -> torch.Tensor:
        with self._stand_ins.installed(), self._arithmetic():
            if not (self.recipe.split and batches.count_rows(fields)):
                return self._encode(fields)
            features = self._encode_pieces(fields, self.recipe.mask)
            return features if features is not None else self._encode(fields)

    def _encode_pieces(self, fields: Fields, mask: str | None) -> torch.Tensor | None:
        """None if trimming cut into the feature, as it can with `out[:, :10]` on a short text."""
        pieces, positions = batches.plan(fields, mask, self._device)
        parts = []
        for piece in pieces:
            try:
                parts.append(self._encode(batches.take(fields, piece, mask)))
            except IndexError:
                return None
            if mask and parts[-1].shape[1:] != self.recipe.shape:
                return None
        if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
            return None
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        if positions == list(range(len(positions))):
            return joined
        return joined[to_device(torch.tensor(positions), self._device)]

    def _encode(self, fields: Fields) -> torch.Tensor:
        features = self._frozen(map_tensors(self._prepare, fields))
        if not isinstance(features, torch.Tensor):
            raise LaunchError(
                f"Frozen({type(self._frozen.module).__name__}) gives a {type(features).__name__}, "
                "and the Trainer needs one tensor from each encoder.",
                "Pick it with output=, for example output=lambda out: out.last_hidden_state[:, 0].",
            )
        # A view such as hidden[:, 0] would keep all of `hidden` alive.
        return features.clone(memory_format=torch.contiguous_format)

    def _prepare(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value.to(self._device)
        channels_last = self.recipe.convolutions != "plain"
        return in_layout(to_device(value, self._device), self.recipe.weight_dtype, channels_last)

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.recipe.arithmetic == "autocast":
                stack.enter_context(torch.autocast(self._device.type, HALF[self.recipe.precision]))
            elif self._device.type in ("cpu", "cuda"):  # the caller's autocast is for the head
                stack.enter_context(torch.autocast(self._device.type, enabled=False))
            if self.recipe.arithmetic == "tf32":
                stack.enter_context(_tf32())
            if self._device.type == "cuda" and self.recipe.split:
                stack.enter_context(_without_cudnn_attention())
            yield


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """cuDNN spends some 80 ms on each new shape, and trimmed batches have many."""
    cuda = torch.backends.cuda
    if not hasattr(cuda, "cudnn_sdp_enabled") or not cuda.cudnn_sdp_enabled():
        yield
        return
    cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(True)


@contextmanager
def _tf32() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    name, on = (
        ("fp32_precision", "tf32") if hasattr(torch.backends, "fp32_precision") else ("allow_tf32", True)
    )
    before = getattr(matmul, name)
    setattr(matmul, name, on)
    try:
        yield
    finally:
        setattr(matmul, name, before)
