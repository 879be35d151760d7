"""Check a language model for wrongly shifted labels, and for reading the token to predict.

The labels are read off the gradient of the logits, so it does not matter who shifts them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hookreg._internal.batch_parts import target_of
from hookreg._internal.trees import map_tensors, tensors_in
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.detect.probes.bench import Bench, NotApplicable, change, floats
from hookreg.explain.rerun import run_loss

MIN_LABELS = 32
_OFFSETS = range(4)

define_kind(
    "label_shift",
    Topic.LEARNING,
    "A language model's labels are not the next tokens",
    "Shift the labels exactly once",
    why="The model learns to copy its input, or to skip a token",
    example="model(input_ids=tokens[:, :-1], labels=tokens[:, 1:])  # which shifts again",
    is_cause=True,
)
define_kind(
    "future_leak",
    Topic.LEARNING,
    "A position can see the token that it has to predict",
    "Check the causal mask",
    why="The loss is very low, and the model cannot generate",
    example="self.encoder(self.embed(tokens))  # with no mask",
    is_cause=True,
)


@dataclass
class _Head:
    """Describes logits that are trained to predict one input's tokens, `offset` positions ahead."""

    bench: Bench
    key: str  # of the logits in the output
    tokens_at: int  # which of the batch's tensors
    tokens: Tensor
    is_labelled: Tensor
    offset: int

    def changed(self, distance: int) -> tuple[Any, Tensor, Tensor]:
        """Replace one token in each row, `distance` positions after a labelled position.

        Return the new batch, the changed rows, and the labelled position in each of those rows.
        """
        positions = torch.arange(self.is_labelled.size(1), device=self.tokens.device)
        fits = (positions + distance >= 0) & (positions + distance < self.tokens.size(1))
        usable = self.is_labelled & fits
        rows = usable.any(1).nonzero().flatten()
        at = (usable.cumsum(1) * 2 > usable.sum(1, keepdim=True)).int().argmax(1)[rows]
        # Replace it with a token that is a label somewhere, and so is not padding.
        places = self.is_labelled.nonzero()
        places = places[places[:, 1] + self.offset < self.tokens.size(1)]
        known = self.tokens[places[:, 0], places[:, 1] + self.offset].unique()
        tokens = self.tokens.clone()
        following = torch.searchsorted(known, tokens[rows, at + distance], right=True)
        tokens[rows, at + distance] = known[following % len(known)]
        numbers = itertools.count()
        new = _rows_first(self.bench, tokens).contiguous()
        sample = map_tensors(
            lambda x: new if next(numbers) == self.tokens_at else x, self.bench.batch.sample
        )
        return sample, rows, at

    def effect_of(self, distance: int) -> float:
        """Return how much a position's logits change with the token `distance` ahead, or else 0."""
        sample, rows, at = self.changed(distance)
        if not len(rows):
            raise NotApplicable("the sequences are too short")
        before, again, after = (
            _by_position(self.bench, self.bench.outputs(x)[self.key], self.tokens)
            for x in (self.bench.batch.sample, self.bench.batch.sample, sample)
        )
        assert before is not None and again is not None and after is not None
        if change(before, again).max() > self.bench.tolerance:
            raise NotApplicable("the output differs from call to call")
        amount = float(change(before[rows, at], after[rows, at]).median())
        return amount if amount > self.bench.tolerance else 0.0


def label_offset(bench: Bench) -> Incident | None:
    heads = _heads(bench)
    if any(head.offset == 1 for head in heads):
        return None
    head = heads[-1]
    if head.offset == 0:
        # An autoencoder sees both ways, and a model that shifts its input does not see its label.
        if head.effect_of(1) or not (head.effect_of(0) and head.effect_of(-1)):
            raise NotApplicable("it is trained to give back its tokens, and is not causal")
        message = (
            "the labels are never shifted: each position of this causal model is trained to "
            "predict the token that it was given"
        )
        remedy = "It learns to copy. Compare logits[:, :-1] with tokens[:, 1:]."
    else:
        if head.effect_of(head.offset - 1):  # its logits only begin later than its tokens
            return None
        message = (
            "the labels are shifted more than once: each position is trained to predict the token "
            f"{head.offset} ahead, and not the next"
        )
        remedy = (
            "Shift in the data or in the loss, not in both. Hugging Face's models shift inside, so "
            "give them labels equal to input_ids."
        )
    message += f".\nThat holds for the {int(head.is_labelled.sum())} labels of one batch.\n{remedy}"
    return Incident("label_shift", message, details={"offset": head.offset})


def future_tokens(bench: Bench) -> Incident | None:
    heads = [head for head in _heads(bench) if head.offset]
    if not heads:
        raise NotApplicable("it is not trained to predict later tokens")
    # Of two inputs with the same text, one may be an encoder's.
    if not all(amounts := [head.effect_of(head.offset) for head in heads]):
        return None
    name = _first_to_see(heads[-1])
    where = "" if name is None else f", from {bench.describe(name)} on"
    message = (
        f"the model sees the future: each position can read the token that it has to predict{where}"
        f".\nReplacing that token changes the position's logits by {100 * amounts[-1]:.2g}%.\nThe "
        "loss will look very good, and generation will not work. Give attention a causal mask, and "
        "pad convolutions on the left only."
    )
    return Incident("future_leak", message, module=name, details={"change": amounts[-1]})


def _first_to_see(head: _Head) -> str | None:
    sample, rows, at = head.changed(head.offset)
    shape = tuple(head.tokens.shape)

    def trace(sample: Any) -> list[tuple[str, Tensor]]:
        seen = []

        def keep(name: str, _module: nn.Module, output: Any) -> None:
            x = next(iter(floats(output).values()), None)
            if x is not None and x.ndim == 3 and shape[0] != shape[1]:
                x = x.transpose(0, 1) if x.shape[:2] == shape[::-1] else x
            elif x is not None:
                x = _rows_first(head.bench, x)
            if x is not None and x.ndim == 3 and x.shape[:2] == shape:
                seen.append((name, x[rows, at]))

        with head.bench.watching(lambda *_: None, keep):
            head.bench.outputs(sample)
        return seen

    pairs = zip(trace(head.bench.batch.sample), trace(sample), strict=False)
    tolerance = head.bench.tolerance
    return next(
        (a for (a, x), (b, y) in pairs if a == b and change(x, y).median() > tolerance), None
    )


def _heads(bench: Bench) -> list[_Head]:
    inputs = list(_token_inputs(bench))
    if not inputs:
        raise NotApplicable("the batch has no sequences of tokens")
    bench.set_mode(train=False)
    # cuDNN's recurrent layers have no backward pass in eval mode, but this one ends at the logits.
    with torch.enable_grad():
        output, sample = bench.forward(bench.batch.sample)
        loss = run_loss(bench.task, output, sample)
    outputs = {key: x for key, x in floats(output).items() if x.ndim > 1 and x.requires_grad}
    heads = []
    for key, logits in outputs.items():
        [whole] = torch.autograd.grad(loss, logits, retain_graph=True, allow_unused=True)
        for place, tokens in inputs if whole is not None else ():
            if (gradient := _by_position(bench, whole, tokens)) is None:
                continue
            lowest, labels = gradient.min(2)  # only the label's logit is pulled up
            is_labelled, fits = lowest < 0, []
            for offset in _OFFSETS:
                length = max(min(labels.size(1), tokens.size(1) - offset), 0)
                equal = labels[:, :length] == tokens[:, offset:][:, :length]
                hits = equal[is_labelled[:, :length]]
                if len(hits) >= MIN_LABELS and hits.float().mean() > 0.97:
                    fits.append(offset)
            if len(fits) == 1:  # text that repeats itself fits several
                heads.append(_Head(bench, key, place, tokens, is_labelled, fits[0]))
    if not heads:
        raise NotApplicable("its labels are not the tokens of its input, or are too few to tell")
    return heads


def _token_inputs(bench: Bench) -> Iterator[tuple[int, Tensor]]:
    sample = bench.batch.sample
    tensors = tensors_in(sample)
    target = target_of(sample)
    for place, tensor in enumerate(tensors):
        is_target = tensor is target and not any(x is tensor for x in tensors[place + 1 :])
        if tensor.ndim == 2 and tensor.dtype in (torch.int64, torch.int32) and not is_target:
            yield place, _rows_first(bench, tensor)


def _rows_first(bench: Bench, tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1) if bench.batch.layout == "columns" and tensor.ndim > 1 else tensor


def _by_position(bench: Bench, logits: Tensor, tokens: Tensor) -> Tensor | None:
    """Reshape logits to [samples, positions, vocabulary], or return None if they do not fit."""
    rows, length = tokens.shape
    if logits.ndim == 2 and len(logits) == tokens.numel():
        logits = logits.unflatten(0, tuple(_rows_first(bench, tokens).shape))
    if logits.ndim != 3:
        return None
    logits = _rows_first(bench, logits)
    if logits.size(2) == length and logits.size(1) not in (length, length - 1):
        logits = logits.transpose(1, 2)
    return logits if len(logits) == rows and length - 3 <= logits.size(1) <= length else None
