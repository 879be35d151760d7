"""Tasks by name: models that compute their own loss."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import Tensor

from hookreg._internal.batch_parts import target_of
from hookreg._internal.criteria import IGNORED, count_labels
from hookreg._internal.log import log
from hookreg.components.meters import Accuracy
from hookreg.core.errors import ConfigError
from hookreg.core.protocols import Meter
from hookreg.core.registry import TASKS
from hookreg.core.task import Task, Traits, batch_part


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def logits_of(output: Any) -> Any:
    is_plain = type(output) in (tuple, list) and len(output) > 1
    return output[1] if is_plain else _field(output, "logits")


@TASKS.register("own_loss")
class OwnLoss(Task):
    """A task for models whose `model(**batch)` returns the loss, as Hugging Face's models do."""

    _has_missed_logits = False

    def forward(self, batch: Any) -> Any:
        return self.model(**self._keywords(batch))

    def _keywords(self, batch: Any) -> Mapping[str, Any]:
        if not isinstance(batch, Mapping):
            raise ConfigError(
                f"This TASK calls model(**batch), so a batch is a dict, and the data gave a "
                f"{type(batch).__name__}."
            )
        return batch

    def compute_loss(self, output: Any, batch: Any) -> Tensor | Mapping[str, Any] | None:
        if isinstance(output, Tensor):
            return output
        loss = output[0] if type(output) in (tuple, list) else _field(output, "loss")
        if loss is None and self.train:
            raise ConfigError(
                f"This TASK takes the loss from the model, which returned none for a batch of "
                f"{', '.join(batch)}. Hugging Face's models need labels for it."
            )
        # A mapping's other numbers are logged as the loss's terms.
        return output if loss is not None and type(output) is dict else loss

    def batch_target(self, batch: Any) -> Any:
        return target_of(batch)

    def loss_divisor(self, batch: Any) -> float | None:
        """Count the labels that a Hugging Face model's cross-entropy is the mean over."""
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.is_nested:
            return None
        if type(self).compute_loss is not OwnLoss.compute_loss:
            return None
        config = getattr(self._pretrained, "config", None)
        if hasattr(config, "ctc_loss_reduction"):  # CTC is a mean over samples
            return None
        ignored = getattr(config, "semantic_loss_ignore_index", IGNORED)
        return count_labels(labels[..., 1:] if self._shifts_labels else labels, ignored)

    @cached_property
    def _pretrained(self) -> Any:
        """Return the outermost Hugging Face model, which may be inside a wrapper such as PEFT's."""
        modules = self.base_model.modules()
        return next((module for module in modules if hasattr(type(module), "can_generate")), None)

    @cached_property
    def _shifts_labels(self) -> bool:
        """Whether the model is a decoder, which predicts each label from the tokens before it."""
        model = self._pretrained
        return bool(model and model.can_generate() and not model.config.is_encoder_decoder)

    def update_meters(self, meters: Mapping[str, Meter], output: Any, target: Any) -> None:
        if (logits := logits_of(output)) is not None:
            shifted = {name: x for name, x in meters.items() if self._shifts_for(x)}
            if shifted:
                super().update_meters(shifted, logits[..., :-1, :], target[..., 1:])
            if others := {name: x for name, x in meters.items() if name not in shifted}:
                super().update_meters(others, logits, target)
        elif not self._has_missed_logits:
            self._has_missed_logits = True
            log.warning(
                "Notice: the model returns no logits, so %s see nothing.", ", ".join(meters)
            )

    def _shifts_for(self, meter: Meter) -> bool:
        """Return whether hookreg lines up a decoder's logits with its labels for this meter."""
        return isinstance(meter, Accuracy) and self._shifts_labels


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


@TASKS.register("causal_lm")
class CausalLm(OwnLoss):
    """A task for causal language models, which predict each label from the tokens before it.

    The first label of a row is therefore never predicted.
    """

    task_traits = Traits(weight_unit="tokens", from_loss={"perplexity": perplexity})

    def _keywords(self, batch: Any) -> Mapping[str, Any]:
        if "labels" in super()._keywords(batch):
            return dict(batch)
        if "input_ids" not in batch:
            raise ConfigError(
                f"TASK=causal_lm needs input_ids, and a batch has {', '.join(batch)}."
            )
        labels = batch["input_ids"]
        if (mask := batch.get("attention_mask")) is not None:
            labels = labels.masked_fill(mask == 0, IGNORED)
        return {**batch, "labels": labels}

    def batch_target(self, batch: Any) -> Any:
        return self._keywords(batch)["labels"]

    def loss_divisor(self, batch: Any) -> float:
        if not isinstance(labels := self.batch_target(batch), Tensor):
            raise ConfigError(
                "TASK=causal_lm needs batches of tensors. For lists of tokens, set "
                "DATA.TRAIN.COLLATE_FUNCTION=pad."
            )
        return count_labels(labels[..., 1:])

    def _shifts_for(self, meter: Meter) -> bool:
        return True


@TASKS.register("detection")
class Detection(Task):
    """A task for torchvision-style detectors, which return losses in training, else predictions."""

    task_traits = Traits(collate="list", meter_splits=("val", "test"), evaluates_loss=False)

    def forward(self, batch: Any) -> Any:
        images = list(batch_part(batch, "input"))
        if not self.train:
            return self.model(images)
        return self.model(images, list(batch_part(batch, "target")))

    def compute_loss(self, output: Any, batch: Any) -> Mapping[str, Any] | None:
        if not self.train:
            return None
        if not isinstance(output, Mapping):
            raise ConfigError(
                "TASK=detection expects a dict of losses from a model in training mode, and got a "
                f"{type(output).__name__}."
            )
        return {"loss": sum(output.values()), **output}

    def batch_target(self, batch: Any) -> Any:
        targets = super().batch_target(batch)
        return None if targets is None else list(targets)
