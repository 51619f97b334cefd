"""From a dataset to batches on the device, with one feature for each encoder."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from launcher.train import memory
from launcher.train.cache.fetching import Fetcher
from launcher.train.cache.policy import FeatureCache, FirstLook
from launcher.train.cache.survey import Surveyor
from launcher.train.context import Context
from launcher.train.encoders import is_sequence
from launcher.train.reading import Piece, Reader
from launcher.train.tensors import move_batch, size_in_bytes

_TUNING_SAMPLES = 8
_QUICK_SAMPLE_BYTES = 2**15  # stacking these takes less time than a hand-over from a worker


class Feed:
    def __init__(self, context: Context, dataset: Any) -> None:
        self.length = len(dataset)
        self.live: set[str] = set()  # what has been found to vary, and is not cached
        self._context = context
        self._reader = Reader(dataset, context.options.collate, context.options.seed)
        self._fetcher = Fetcher(self._reader, {}, {})
        self._surveyor = Surveyor(self._reader)
        context.loader.expect(self._reader.look, self._fetcher, self._surveyor)
        self._cache: FeatureCache | None = None
        self._move = functools.partial(move_batch, device=context.ranks.device)
        self._load_limit = 0

    def prepare(self, epoch: int, fresh: bool = True) -> int:
        """All ranks call this before a pass. Returns the draw for its pieces."""
        if not self._load_limit:
            self._start(min(epoch, 0))
        if self._cache is None:
            return epoch
        self._fetcher, draw = self._cache.prepare(epoch, fresh)
        return draw

    def piece_size(self, micro_batch: int) -> int:
        if self._context.options.micro_batch:
            return micro_batch
        if self._fetcher.sample_bytes is None:
            return min(micro_batch, self._load_limit)
        return min(
            micro_batch, memory.samples_to_load(self._fetcher.sample_bytes, self._context.ranks.device)
        )

    def batches(self, pieces: Iterable[Piece]) -> Iterator[Any]:
        context = self._context
        for batch, features, damage in context.loader.stream(
            self._fetcher, pieces, here=self._fetcher.is_quick
        ):
            context.pulse.beat()
            if damage:
                context.display.warn(f"{damage}. What it held is read and encoded live.", any_rank=True)
            yield self._with_features(batch, features) if context.encoders else self._move(batch)

    def close(self) -> None:
        if self._cache is not None:
            self._cache.close()

    def _start(self, draw: int) -> None:
        """A look at the first samples gives their size, and something real to tune the encoders on."""
        context = self._context
        automatic = context.options.workers is None and context.options.collate is None
        in_memory = automatic and _is_in_memory(self._reader.dataset)

        def look(count: int) -> FirstLook:
            pieces = [Piece(np.arange(count), draw)]
            return FirstLook(*next(context.loader.stream(self._reader.look, pieces, here=in_memory)))

        sample_bytes = size_in_bytes(look(1).batch)
        self._fetcher.is_quick = in_memory and sample_bytes <= _QUICK_SAMPLE_BYTES
        self._load_limit = memory.samples_to_load(sample_bytes, context.ranks.device)
        if not context.encoders:
            return
        most = memory.ENCODED_AT_ONCE[context.ranks.device.type]
        build_size = min(self._load_limit, context.options.micro_batch or most, most)
        self._load_limit = min(self._load_limit, memory.FULL_SPEED)
        first = look(min(self.length, _TUNING_SAMPLES, build_size))
        for encoder in context.encoders.values():
            encoder.inputs(first.batch)
            if encoder.choices is None:
                encoder.tune(first.batch)
                context.pulse.beat()
        if context.options.cache is not False:
            self._cache = FeatureCache(context, self._surveyor, first, build_size, self.live)

    def _with_features(self, batch: Any, stored: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        encoders = self._context.encoders
        features = {
            name: self._move(stored[name]) if name in stored else encoder(encoder.inputs(batch))
            for name, encoder in encoders.items()
        }
        read = {field for encoder in encoders.values() for field in encoder.frozen.fields}
        others = {key: value for key, value in batch.items() if key not in read or is_sequence(value)}
        return self._move(others) | {name: self._for_head(feature) for name, feature in features.items()}

    def _for_head(self, feature: torch.Tensor) -> torch.Tensor:
        reduced = (
            feature.dtype in (torch.bfloat16, torch.float16) and self._context.options.precision != "full"
        )
        return feature.to(self._context.head.dtype) if reduced else feature


def _is_in_memory(dataset: Any) -> bool:
    return (
        _is_in_memory(dataset.dataset) if type(dataset) is Subset else type(dataset) in (list, TensorDataset)
    )
