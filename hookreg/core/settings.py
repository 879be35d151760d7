"""The checked config as plain dataclasses, one for each section."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar, cast

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt

from hookreg.core.config_record import ConfigRecord

Section = TypeVar("Section")


@dataclass(frozen=True)
class RunConfig:
    """Holds the top-level config keys. As in every section, a field's name is its key.

    Config:
        IMPORTS: Modules or `.py` files to import first, so that they can register hooks and
            components.
        USER: Your own keys, unchecked.
        TASK: A built-in task, or the import path of a `Task` subclass.
        LOSS: The loss.
        SEED_VALUE: Seeds what hookreg builds: network, shuffling, augmentation. Given a model in
            Python, it leaves the global generators alone.
        TEST_MODEL: Run test phases, on any split.
        TEST_ONLY: Evaluate the test data (or else the validation data) and the extra sets, with no
            training.
        SANITY_CHECK: Evaluate one batch of each set before the first update, and leave no trace.
        TEST_EVERY_NUM_EPOCH: Test after epochs 0, n, 2n, ..., and at the end.
        TEST_EVERY_NUM_ITERS: Test every n iterations instead, and at the end.
    """

    IMPORTS: list[str] = field(default_factory=list)
    USER: dict[Any, Any] | None = field(default_factory=dict)
    TASK: str | None = None
    LOSS: dict[str, Any] = field(default_factory=dict)
    SEED_VALUE: Annotated[int, Field(ge=0, lt=2**32)] = 0
    TEST_MODEL: bool = True
    TEST_ONLY: bool = False
    SANITY_CHECK: bool = True
    TEST_EVERY_NUM_EPOCH: PositiveInt = 1
    TEST_EVERY_NUM_ITERS: PositiveInt | None = None


@dataclass(frozen=True)
class HooksConfig:
    """Holds the keys under HOOKS that belong to no single hook.

    Config:
        IGNORE_INCIDENTS: Kinds of warning to leave out. `kind:place` leaves out those of one
            module, parameter or line, such as `train.py:12`.
        EVIDENCE_MB: In a loop of your own, the megabytes of tensors that hookreg may keep alive on
            each device, to explain a fault.
    """

    IGNORE_INCIDENTS: list[str] = field(default_factory=list)
    EVIDENCE_MB: NonNegativeFloat = 64.0


@dataclass(frozen=True)
class OptimizerConfig:
    """Holds the keys under OPTIMIZER that hookreg reads itself.

    Config:
        num_epochs: Passes over the training data.
        max_iterations: The length of the run in steps, in place of `num_epochs`.
        accumulate_steps: Gradient accumulation: batches for each update.
        regularize_bn: Weight decay on norm layers: torch's, and any class named `*Norm`.
        regularize_bias: Weight decay on biases.
        param_groups: Groups of parameters with their own rate or decay, or frozen.
        alternate: Optimizers that take turns, by name, each with `match`, `every` and any
            arguments of its own.
        pass_model: Give the optimizer's factory the model in place of parameters.
        scheduler_unit: When a scheduler of yours steps: `steps` or `epochs`.
        scheduler_metric: What a plateau scheduler follows.
        lr_schedule: The learning rate schedule.
    """

    num_epochs: PositiveInt = 20
    max_iterations: PositiveInt | None = None
    accumulate_steps: PositiveInt = 1
    regularize_bn: bool = True
    regularize_bias: bool = True
    param_groups: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    alternate: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    pass_model: bool = False
    scheduler_unit: Literal["steps", "epochs"] = "steps"
    scheduler_metric: str = "loss"
    # Here and not in a default option, which would overrule a schedule in an optimizer's file.
    lr_schedule: dict[str, Any] = field(
        default_factory=lambda: {"name": "constant", "warmup_steps": 0}
    )


@dataclass(frozen=True)
class AmpConfig:
    """Holds the mixed precision settings, under AMP.

    Config:
        dtype: Mixed precision: `fp32`, `bf16` or `fp16`.
    """

    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.dtype)


@dataclass(frozen=True)
class Settings:
    """Holds the config's sections by class, as in `settings[DdpConfig].stall_timeout`."""

    sections: Mapping[type, object]
    defaults: Mapping[str, Any]  # of the config
    record: ConfigRecord

    def __getitem__(self, section: type[Section]) -> Section:
        return cast(Section, self.sections[section])

    @property
    def test_only(self) -> bool:
        return self[RunConfig].TEST_ONLY
