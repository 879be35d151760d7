"""Batches from a loader that hookreg does not control.

To resume, the random state from the start of the pass is put back and the loader is run up to its
position. That repeats its shuffle, its workers' seeds and what the workers have drawn since.
"""

from __future__ import annotations

import copy
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from hookreg._internal import rng
from hookreg._internal.log import log
from hookreg.core.records import BatchRecord
from hookreg.data.datasets import FailedRead
from hookreg.data.feed import BatchSource, generator_caveats, set_epoch
from hookreg.data.sampling import Loading


class LoaderFeed(BatchSource):
    """A batch source that iterates over a loader. Its `position` counts batches."""

    def __init__(self, loader: Any, split: str, device: torch.device) -> None:
        super().__init__(loader, split)
        self.loader = loader
        self.device = device
        batch_sampler = getattr(loader, "batch_sampler", None)
        samplers = [getattr(holder, "sampler", None) for holder in (loader, batch_sampler)]
        self._samplers = list({id(s): s for s in (batch_sampler, *samplers)}.values())
        generators = (getattr(holder, "generator", None) for holder in (loader, *self._samplers))
        self._generators = [g for g in generators if isinstance(g, torch.Generator)]
        self._start: dict[str, Any] = {}
        self._fetched = 0
        self._drained = False
        self._resumed: dict[str, Any] = {}

    def _rest_of_epoch(self) -> Generator[BatchRecord]:
        set_epoch(self.epoch, self.loader, getattr(self.loader, "dataset", None), *self._samplers)
        resumed, self._resumed = self._resumed, {}
        self._fetched, self._drained = self.position, False
        batches = self._reopen(resumed) if resumed else self._open()
        for sample in batches:
            self._fetched += 1
            yield BatchRecord(sample)
        self._drained = True

    def _open(self) -> Iterator[Any]:
        self._start = {"global": rng.full_state(self.device), "own": self._generator_states()}
        return self._iterate()

    def _iterate(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self.loader)
        return batches

    def _reopen(self, saved: dict[str, Any]) -> Iterator[Any]:
        if self.epoch and getattr(self.loader, "persistent_workers", False):
            # Starting the workers draws a seed, which only the first pass did.
            with rng.preserved(self.device):
                iter(self.loader)
        if saved["drained"]:
            self._drained = True
            return iter([])
        if "loader" in saved and hasattr(self.loader, "load_state_dict"):
            self.loader.load_state_dict(saved["loader"])
            if self.position:
                with rng.preserved(self.device):
                    return self._open()
        if not self.position:
            return self._open()
        # The train and test loaders may share a generator, so it too is left as it is found.
        generators_now = self._generator_states()
        with rng.preserved(self.device):
            batches = self._open_at_position(saved)
        if saved["generators"] is not None:
            self._set_generators(generators_now)
        return batches

    def _open_at_position(self, saved: dict[str, Any]) -> Iterator[Any]:
        log.info("Reading past the first %d batches of the %s.", self.position, self.name)
        self._go_back_to(saved["start"])
        batches = self._open()
        for _ in islice(batches, self.position):
            self._pass_over()
        return batches

    def _pass_over(self) -> None:
        """Let a subclass note a batch that has been read only to reach the position."""

    def _go_back_to(self, start: dict[str, Any]) -> None:
        rng.set_state(start["global"], self.device)
        self._set_generators(start["own"])

    def _set_generators(self, states: Sequence[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)

    def _generator_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def indices_of(self, number: int) -> Sequence[int] | None:
        """Find a batch's indices by running the sampler again from the pass's first RNG state."""
        loader = self.loader
        if type(loader) is not DataLoader or loader.batch_sampler is None or self.caveats():
            return None
        twin: DataLoader[Any] = DataLoader(
            range(len(loader.dataset)),  # type: ignore[arg-type]
            batch_sampler=loader.batch_sampler,
            generator=loader.generator,
            collate_fn=list,
        )
        generators_now = self._generator_states()
        with rng.preserved(self.device):
            self._go_back_to(self._start)
            indices = next(islice(twin, self.position + number, None), None)
        self._set_generators(generators_now)
        return indices

    def failed_read(self) -> FailedRead | None:
        indices = self.indices_of(self._fetched - self.position) if self._start else None
        return None if indices is None else FailedRead(self.loader.dataset, indices)

    def advance(self, batches: Sequence[BatchRecord]) -> None:
        for batch in batches:
            self.position += not batch.is_filler

    def next_epoch(self) -> None:
        super().next_epoch()
        self._start, self._fetched, self._drained, self._resumed = {}, 0, False, {}

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"generators": self._generator_states()}
        if self._resumed:
            return self._resumed | state
        state |= {"start": self._start, "drained": self._drained}
        if self._fetched != self.position or self.has_failed:
            # It has run ahead, so only the start of the pass is of use.
            generators = None if self.position else self._start.get("own")
            return state | {"generators": generators, "drained": False}
        if hasattr(self.loader, "state_dict"):
            state["loader"] = copy.deepcopy(self.loader.state_dict())
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._resumed = state if "start" in state else {}
        self._start, self._fetched, self._drained = {}, self.position, False
        self._set_generators(state.get("generators") or ())

    def count_batches(self, position: int = 0) -> int | None:
        try:
            return max(len(self.loader) - position, 0)
        except TypeError:
            return None

    def certain_batches(self) -> int:
        """Return the batches left in a map-style DataLoader, or 0: a stream's length is a guess."""
        dataset = self.loader.dataset if isinstance(self.loader, DataLoader) else None
        is_indexed = dataset is not None and not isinstance(dataset, IterableDataset)
        return (self.count_batches(self.position) or 0) if is_indexed else 0

    @property
    def batches_done(self) -> int:
        return self.position

    def layout(self) -> str:
        batches, size = self.count_batches(), getattr(self.loader, "batch_size", None)
        number = "a stream of" if batches is None else batches
        return f"{number} batches of {size}" if size else f"{number} batches"

    def caveats(self) -> list[str]:
        loader = self.loader
        if hasattr(loader, "state_dict"):
            return ["it depends on what the loader's own state_dict covers"]
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return ["it is a stream, which has to give the same batches when it is read again"]
        caveats = generator_caveats([loader.dataset, loader.collate_fn])
        if loader.persistent_workers and self.epoch:
            caveats.append("the random state inside persistent workers is not saved")
        if loader.num_workers and not getattr(loader, "in_order", True):
            caveats.append("its workers deliver out of order")
        for sampler in self._samplers:
            if not type(sampler).__module__.startswith(("torch.utils.data", "builtins")):
                caveats.append(f"any state in its sampler {type(sampler).__name__} is not saved")
        return caveats


class SeededStream:
    """A loader for an IterableDataset, whose random numbers are independent of the model's."""

    def __init__(self, dataset: IterableDataset[Any], loading: Loading) -> None:
        self.dataset = dataset
        self.batch_size = loading.batch_size
        self._loading = loading
        self._seed = 0
        self._generator = torch.Generator()
        self.loader = DataLoader(
            dataset,
            loading.batch_size,
            collate_fn=loading.collate,
            drop_last=loading.drop_last,
            num_workers=loading.num_workers,
            pin_memory=loading.pin_memory,
            generator=self._generator,
        )

    def set_epoch(self, epoch: int) -> None:
        seed, rank = self._loading.epoch_seed(epoch), self._loading.rank
        self._seed = rng.derive_seed(seed, rank) if rank else seed

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return self.read(self.loader)

    def read(self, loader: Iterable[Any], first: int = 0) -> Iterator[Any]:
        """Yield a loader's batches, seeded as the batches of this pass from number `first` on."""
        self._generator.manual_seed(self._seed)
        batches = None
        for index in count(first):
            with rng.preserved():
                rng.seed_host(rng.derive_seed(self._seed, index))
                if batches is None:
                    batches = iter(loader)
                fetched = list(islice(batches, 1))
            if not fetched:
                return
            yield fetched[0]
