"""What the engine expects of a meter, and what it offers to hooks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from hookreg._internal.media import Media
from hookreg.core.incident import Incident


class Meter(Protocol):
    """The part of torchmetrics' interface that the loop uses."""

    def update(self, output: Any, target: Any, /) -> object: ...
    def compute(self) -> Any: ...
    def reset(self) -> object: ...


class Samples(Protocol):
    """Gives access by index to a split's data, apart from the loop's pass over it."""

    def __len__(self) -> int: ...

    def read(self, batches: Sequence[Tensor] | Tensor) -> Iterator[Any]:
        """Yield a batch on the device for each row of indices. The global RNG is unchanged."""


class Services(Protocol):
    """Provisional: what the engine does for hooks, beyond the methods of `Task`."""

    def hooks(self) -> Sequence[Any]:
        """Return the hooks that run on this rank."""

    def pause(self, hook: Any, until: float = math.inf) -> None:
        """From the next step, skip the hook's step events until that iteration or a new phase."""

    def spare_batches(self, hook: Any, count: float = math.inf) -> None:
        """In `see_batch`, skip the hook for the next `count` training batches of this pass."""

    def attempt(self, hook: Any, check: Callable[[], object]) -> None:
        """Run `check` without gradients or autocast. If it raises, turn the hook off."""

    def has_terminal(self) -> bool:
        """Return whether hookreg may draw on stdout, which is not so in a user's own loop."""

    def report(self, incident: Incident) -> None: ...

    def log_line(self, line: Mapping[str, Any]) -> None:
        """Fire `on_log` with a line as a JSONL file would hold it, but with NaN and inf intact."""

    def log_media(self, media: Media) -> None:
        """Pass an image or a text to each hook that has `write_media(task, media)`."""

    def write_checkpoint(self) -> None:
        """Save a checkpoint now if this is a safe point, and otherwise at the next one."""

    def keep_best(self, monitor: Any) -> None:
        """Choose the `Monitor` for best.pt. Call it in `check_start`; the last call counts."""

    def write_if_best(self) -> bool:
        """Save if the phase that has ended is among the best so far. Return True if so."""

    def last_saved(self) -> float:
        """Return the `time.monotonic()` of the latest checkpoint, or of the launch."""

    def save_when_finished(self) -> None:
        """Save whatever is unsaved when training finishes or is asked to stop."""

    def step_is_open(self) -> bool:
        """Whether a step has begun, and can still be skipped."""

    def step_is_vetoed(self) -> bool:
        """Whether a hook has asked to skip the open step, roll back or stop."""

    def skip_step(self) -> None:
        """Skip the open step as a matter of course, with no incident."""

    def step_rewound(self) -> AbstractContextManager[None]:
        """Put the model back to the start of the open step, for a block that leaves no trace."""

    def is_model_sharded(self) -> bool:
        """Return whether the model is sharded. If so, rewind a step only inside `take_turns`."""

    def take_turns(self, work: Callable[[], object] | None) -> bool:
        """Run each rank's `work` in turn, until one returns true. All ranks must call this."""

    def whole(self, tensor: Any) -> Any:
        """Return the full tensor of a state dict entry that may be a shard, in `step_rewound`."""

    def batch_size(self, split: str) -> int:
        """Return the split's configured batch size on one rank."""

    def samples(self, split: str, *, needed_by: str) -> Samples:
        """Return the split's data to read by index, or raise a ConfigError naming `needed_by`."""
