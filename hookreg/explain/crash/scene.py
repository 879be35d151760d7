"""What is known of a crash. The traceback's frames give most of it, at no cost until then."""

from __future__ import annotations

import re
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from hookreg._internal import torch_internals
from hookreg._internal.lines import is_framework, is_users
from hookreg._internal.modules import named_modules
from hookreg._internal.trees import tensors_in
from hookreg.core.errors import first_line, some
from hookreg.core.incident import Incident
from hookreg.core.records import BatchRecord
from hookreg.core.task import Task
from hookreg.data.datasets import FailedRead, describe_sample
from hookreg.explain.nan.samples import confirm_indices

MAX_SECONDS = 30  # for all that is run again


@dataclass
class Crash:
    """Holds an exception from a step, and what has been found out about its cause."""

    task: Task
    error: Exception
    stage: str  # a section of the step; or "loop", for a host's own code
    rewound: Callable[[], AbstractContextManager[None]]  # to the start of the step, for a while
    batch: BatchRecord | None = None
    is_intact: bool = False  # the state from before the step is unharmed
    cause_from_guard: Incident | None = None
    read: FailedRead | None = None
    readers: Mapping[int, int] = field(default_factory=dict)  # the index in hand, by process id
    # What is found out.
    module: nn.Module | None = None
    module_name: str | None = None
    inputs: Any = None
    line: str | None = None
    rows: list[int] = field(default_factory=list)
    read_samples: list[int] = field(default_factory=list)  # where there is no batch to have rows
    remarks: list[str] = field(default_factory=list)
    has_cause: bool = False
    is_reproduced: bool = False
    writes_to_batch: bool = False  # so the batch in hand is no longer as it was read
    # For a collate function of the user's, once the batch can be run again.
    find_samples: Callable[[Crash], list[int]] | None = None
    _found_samples: dict[tuple[int, ...], list[int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.deadline = time.monotonic() + MAX_SECONDS
        self.look_at(self.error)
        if self.batch is not None:
            with suppress(RuntimeError):  # the device may have failed
                confirm_indices(self.batch)

    def look_at(self, error: Exception) -> None:
        """Find the failing module, its inputs and the user's line in the error's traceback.

        `error` is the original, or the same fault from a run without torch.compile.
        """
        self.cause, self.text = error, str(error)
        calls = list(traceback.walk_tb(error.__traceback__))
        # The first is still running: reading its locals would keep them alive until it returns.
        self.frames = [frame for frame, _ in calls[1:]]
        names = {module: name for name, module in named_modules(self.task.base_model).items()}
        for frame in self.frames:
            module = frame.f_locals.get("self")
            if isinstance(module, nn.Module) and module in names:
                if module is not self.module:
                    self.module, self.module_name, self.inputs = module, names[module], None
                if frame.f_code is torch_internals.MODULE_CALL:
                    given = frame.f_locals.get("args", ()), frame.f_locals.get("kwargs", {})
                    self.inputs = dict(enumerate(given[0])) | dict(given[1])
        places = [f"{frame.f_code.co_filename}:{number}" for frame, number in calls]
        if self.text.startswith("Caught ") or "Original Traceback" in self.text:  # in a worker
            places = [f"{x}:{n}" for x, n in re.findall(r'File "(.*?)", line (\d+)', self.text)]
        # A model from a library is as near as the user's own code comes.
        candidates = list(filter(is_users, places)) or [x for x in places if not is_framework(x)]
        self.line = candidates[-1] if candidates else None
        if (
            self.stage in ("loop", "loss")
            and self.module is not None
            and not self.task.run_state.rerun.has_loss
        ):
            self.stage = "forward"

    def says(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.text, re.IGNORECASE))

    def is_like(self, error: Exception | None) -> bool:
        """Return whether `error` matches this crash's, which a worker's error may only quote."""
        whole = without_numbers(f"{first_line(self.error)}\n{self.text}")
        return error is not None and without_numbers(first_line(error)) in whole

    def local(self, *names: str) -> list[Tensor] | None:
        """Return the local tensors of these names, from the innermost frame that has them all."""
        for frame in reversed(self.frames):
            values = [frame.f_locals.get(name) for name in names]
            if all(isinstance(value, Tensor) for value in values):
                return values  # type: ignore[return-value]
        return None

    @property
    def first_input(self) -> Tensor | None:
        """The first tensor that the failing module was given."""
        return next(iter(tensors_in(self.inputs)), None)

    @property
    def module_label(self) -> str:
        return f"{self.module_name or 'the model'} ({type(self.module).__name__})"

    @property
    def can_run_again(self) -> bool:
        is_known_loss = self.stage == "loss" and self.task.run_state.rerun.has_loss
        has_code = self.stage in ("forward", "backward") or is_known_loss
        return has_code and self.batch is not None and bool(self.batch.random)

    @property
    def position(self) -> int:
        return next((n for n, x in enumerate(self.task.step_batches) if x is self.batch), 0)

    @property
    def data(self) -> Any:
        state, loader = self.task.run_state, self.batch and self.batch.loader
        return state.splits.by_name.get(state.progress.split, loader and loader.dataset())

    @property
    def dataset(self) -> Any:
        """The dataset that the batch's indices refer to."""
        return self.data.dataset if isinstance(self.data, DataLoader) else self.data

    @property
    def collate(self) -> Callable[[list[Any]], Any]:
        if isinstance(self.data, DataLoader):
            return self.data.collate_fn
        state = self.task.run_state
        batching = state.splits.batching.get(state.splits.role(state.progress.split))
        return (batching and batching.collate) or default_collate

    @property
    def has_rows(self) -> bool:
        """Whether the batch's size and its batch dimension are known."""
        return bool(self.batch and self.batch.size and self.batch.layout)

    @property
    def samples(self) -> list[int]:
        batch = self.batch
        # A collate function may give the batch other rows than it has samples.
        if batch is None or batch.indices is None or len(batch.indices) != batch.size:
            return self.read_samples
        if self.collate is default_collate or len(self.rows) in (0, batch.size):
            return [batch.indices[row] for row in self.rows]
        if (rows := tuple(self.rows)) not in self._found_samples and self.find_samples:
            self._found_samples[rows] = self.find_samples(self)
        return self._found_samples.get(rows, [])

    def who(self) -> str:
        """Name the samples at fault, as the subject of a sentence, such as "Samples 3, 7"."""
        names = [describe_sample(self.data, index) for index in self.samples]
        if names:
            return f"Sample{'s' * (len(names) > 1)} {some(names)}"
        if self.rows:
            return f"Row{'s' * (len(self.rows) > 1)} {some(map(str, self.rows))} of the batch"
        return "The batch"

    def who_with_verb(self, singular: str, plural: str) -> str:
        """Name the samples at fault with the verb that fits, such as "Samples 3, 7 have"."""
        return f"{self.who()} {plural if len(self.samples or self.rows) > 1 else singular}"


# Lines that give the cause and the remedy, or None if the crash is not of its kind.
Explainer = Callable[[Crash], list[str] | None]


def without_numbers(text: str) -> str:
    return re.sub(r"0x[\da-f]+|[-\d, ]", "", text)


def describe(value: Any) -> str:
    """Describe each tensor in `value` by dtype and shape, and by device unless it is the CPU."""
    texts = [
        f"{f'{key}=' * isinstance(key, str)}{_tensor(tensor)}"
        for key, item in (value.items() if isinstance(value, Mapping) else [(0, value)])
        for tensor in tensors_in(item)
    ]
    return some(texts, 4) or type(value).__name__


def _tensor(tensor: Tensor) -> str:
    shape = "nested" if tensor.is_nested else list(tensor.shape)
    device = "" if tensor.is_cpu else f" on {tensor.device}"
    return f"{str(tensor.dtype).removeprefix('torch.')} {shape}{device}"
