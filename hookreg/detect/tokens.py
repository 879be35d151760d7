"""Checks a sequence model's labels against its inputs, and its masks against its padding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookreg._internal.graphs import graph_nodes, operation
from hookreg._internal.torch_internals import node_saved, node_shape
from hookreg._internal.trees import tensors_in
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.core.records import BatchRecord
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.core.trace import TensorRecord, TracedCall
from hookreg.detect.detector import finding
from hookreg.detect.traces import CLASSES, TraceDetector, label_of, layer_calls, loss_calls

MIN_TOKENS = 32
ENDINGS = 4  # batches whose longest row must end in an ignored token

define_kind(
    "padding",
    Topic.DATA,
    "A mask does not match the padding, most labels are padding, or the end-of-text token is "
    "masked as if it were padding",
    "Build the mask and the ignored labels from the lengths, and give padding an id of its own",
    why="The model learns from padding, or never learns to stop",
    example="tokenizer.pad_token = tokenizer.eos_token\nlabels[input_ids == pad_id] = -100",
    is_cause=True,
)


class Alignment(NamedTuple):
    """How a loss's labels lie against one tensor of token ids."""

    offset: int  # the label at each position is the input this many positions later
    ids: Tensor  # one row for each sample
    labels: Tensor
    counts: Tensor  # whether each label is not ignored


@register_hook("tokens")
class Tokens(TraceDetector):
    """Warns of labels that are not the next tokens, a missing causal mask, and wrong padding."""

    config_switch = True
    _masked_endings = _open_endings = 0

    def read(self, task: Task, batch: BatchRecord) -> None:
        calls = (x for x in batch.trace or () if x.name in ("embedding", "embedding_bag"))
        given = [x.input.whole.cpu() for x in calls if x.input and x.input.whole is not None]
        # Positions and segment ids are the same in each row.
        streams = [x for x in given if x.ndim and len(x) > 1 and not (x == x[0]).all()]
        streams = [x for x in streams if x.ndim > 1 or not (x.diff() == 1).all()]
        streams = [
            x for x in streams if x.ndim != 2 or x.shape[1] == 1 or not (x.T[0] == x.T).all()
        ]
        if not streams or self.reported:
            return
        losses = [x for x in loss_calls(batch) if x.name in CLASSES and _labels(x) is not None]
        aligned = [(x, a) for x in losses for ids in streams if (a := _align(x, ids))]
        following = next((pair for pair in aligned if pair[1].offset == 1), None)
        if following is not None:
            faults = [
                *_open_future(task, batch, following[1], len(streams)),
                *self._ending(batch, *following),
                *self._no_ending(*following),
            ]
        else:
            has_steps = any(x.ndim < 2 or 1 in x.shape for x in streams)  # a decoder's own loop
            shifted = [x for x in aligned if x[1].offset or _is_autoregressive(batch, x[1])]
            faults = [_shift(*pair) for pair in shifted if len(losses) == 1 and not has_steps]
        for ids in (x for x in streams if x.ndim == 2):
            faults += _masks(batch, ids, is_causal=following is not None)
        if any(_padding(ids) for ids in streams if ids.ndim == 2):
            faults += [x for loss in losses for x in _padded_labels(batch, loss)]
        for incident in faults[:1]:
            self.warn(task, "", incident)

    def _ending(self, batch: BatchRecord, loss: TracedCall, at: Alignment) -> Iterator[Incident]:
        """Yield a fault once the longest row of several padded batches has ended in one pad."""
        rows, width = at.ids.shape
        wider = (x.cpu() for x in tensors_in(batch.on_host) if x.shape == (rows, width + 1))
        pad = _padding(next((x for x in wider if x[:, :-1].equal(at.ids)), at.ids))
        is_label = pad is None or (at.labels[at.counts] == pad[0]).any()
        if pad is None or is_label or pad[1].sum(1).min() != 1:
            self._masked_endings = -ENDINGS
            return
        self._masked_endings += 1
        if self._masked_endings == ENDINGS:
            what = (
                f"token {pad[0]} ends every text, even the longest, and is never a label. So "
                "padding and end-of-text (eos) share it, both are masked, and the model never "
                "learns to stop."
            )
            fix = "Pad with another id, or ignore the labels by the texts' lengths."
            yield finding("padding", what, loss.line, fix)

    def _no_ending(self, loss: TracedCall, at: Alignment) -> Iterator[Incident]:
        """Yield a fault once several batches' texts have had a start token, and no end token."""
        is_padded = at.counts.any(1) & ~at.counts[:, -1]
        last = (at.counts.long() * torch.arange(1, at.counts.shape[1] + 1)).argmax(1, keepdim=True)
        endings = at.labels.gather(1, last)[is_padded].flatten()
        first = at.ids[0, 0]
        has_start = (at.ids[:, 0] == first).all() and not (at.ids[:, 1:] == first).any()
        if not (has_start and len(endings) >= 8 and len(endings.unique()) >= 4):
            self._open_endings = -ENDINGS
            return
        self._open_endings += 1
        commonest_share = (endings == endings.mode().values).float().mean()
        if self._open_endings == ENDINGS and commonest_share < 0.5:
            what = (
                f"each text begins with token {first}, but its labels stop with no end-of-text "
                "token (eos), so the model never learns to stop."
            )
            yield finding("padding", what, loss.line, "Append that token to each text.")


def _labels(loss: TracedCall) -> Tensor | None:
    target = loss.arguments["target"]
    labels = target.whole if isinstance(target, TensorRecord) else None
    return None if labels is None or labels.is_floating_point() else labels.cpu()


def _align(loss: TracedCall, ids: Tensor) -> Alignment | None:
    """Return the one offset at which the labels equal the ids, or None."""
    labels, found = _labels(loss), []
    assert labels is not None
    for time in (1, 0) if ids.ndim == 2 else ():
        rows = ids.shape[1 - time]
        if labels.numel() not in (ids.numel(), ids.numel() - rows):
            continue
        own, tokens = (
            (labels.reshape(rows, -1), ids) if time else (labels.reshape(-1, rows).T, ids.T)
        )
        counts = own != loss.arguments["ignore_index"]
        pad = _padding(tokens)
        telling = counts if pad is None else counts & (own != pad[0])
        for offset in (0, 1, 2):
            width = min(own.shape[1], tokens.shape[1] - offset)
            equal = (own[:, :width] == tokens[:, offset:][:, :width])[telling[:, :width]]
            # The last label of a text may be an end-of-text token that the inputs lack.
            if len(equal) >= MIN_TOKENS and (~equal).sum() <= min(rows * offset, len(equal) // 3):
                found.append(Alignment(offset, tokens, own, counts))
    return found[0] if len({x.offset for x in found}) == 1 else None


def _shift(loss: TracedCall, at: Alignment) -> Incident:
    if at.offset:
        what = (
            "the labels are shifted twice: each position has to predict the token after the next."
        )
        fix = "Shift them once. Hugging Face's models do so themselves, and take labels=input_ids."
    else:
        what = "the labels are not shifted: each is the token that its own position is given."
        fix = "Give it tokens[:, :-1] as inputs, and tokens[:, 1:] as labels."
    return finding("label_shift", what, loss.line, fix)


def _open_future(task: Task, batch: BatchRecord, at: Alignment, streams: int) -> Iterator[Incident]:
    """Yield a fault if a model that predicts the next token is able to look at it."""
    assert batch.loss_with_graph is not None
    recurrent = list(layer_calls(batch, nn.RNNBase))
    for layer, call in recurrent if streams == 1 else ():
        reads_tokens = call.input and sorted(call.input.shape[:2]) == sorted(at.ids.shape)
        if layer.bidirectional and reads_tokens:
            what = f"{label_of(task, layer)} is bidirectional, so it reads the token to predict."
            yield finding("future_leak", what, call.line, "Use bidirectional=False.")
    decoders = [call for _, call in layer_calls(batch, nn.TransformerDecoderLayer)]
    # A prefix whose labels are ignored may be open.
    must_be_causal = decoders or (streams == 1 and not recurrent and at.counts[:, 0].all())
    if not (batch.has_whole_graph and must_be_causal):
        return
    verdicts = _verdicts(batch, at)
    if False in verdicts and True not in verdicts:
        calls = [*decoders, *(call for _, call in layer_calls(batch, nn.MultiheadAttention))]
        what = (
            "the labels are the next tokens, but no attention is causal: each position attends to "
            "later ones, and so sees its label."
        )
        fix = "Pass a causal mask, in which True or -inf hides the later positions."
        yield finding("future_leak", what, calls[0].line if calls else None, fix)


def _verdicts(batch: BatchRecord, at: Alignment) -> set[bool | None]:
    """Return `_is_causal` of each node, for the length of the ids and that of the labels."""
    assert batch.loss_with_graph is not None
    nodes, lengths = list(graph_nodes(batch.loss_with_graph)), {at.ids.shape[1], at.labels.shape[1]}
    return {_is_causal(node, length) for node in nodes for length in lengths}


def _is_autoregressive(batch: BatchRecord, at: Alignment) -> bool:
    """Return whether a model reads its tokens once, from the left, unlike an autoencoder."""
    recurrent = [layer.bidirectional for layer, _ in layer_calls(batch, nn.RNNBase)]
    if recurrent:
        return recurrent == [False]
    return _verdicts(batch, at) - {None} == {True}


def _is_causal(node: Any, length: int) -> bool | None:
    """Return whether a node is causal attention, or None if it is none over this many positions.

    Attention that cannot be read counts as causal.
    """
    name = operation(node)
    if name in ("Softmax", "SafeSoftmax") and node_shape(node)[-2:] == [length, length]:
        weights = node_saved(node, "result")
        return weights is None or not weights[0].triu(1).max() > 1e-4
    if name.startswith("ScaledDotProduct"):
        query, key = node_saved(node, "query"), node_saved(node, "key")
        if query is None or key is None or node_saved(node, "is_causal"):
            return True
        if not query.shape[-2] == key.shape[-2] == length:
            return None
        masks = (node_saved(node, x) for x in ("attn_mask", "attn_bias"))
        mask = next((x for x in masks if x is not None), None)
        if mask is None or mask.shape[-2] == 1:
            return False
        return bool((mask.diagonal(1, -2, -1) < -1e3).all())
    return True if "Attention" in name or "CompiledFunction" in name else None


def _padding(ids: Tensor) -> tuple[int, Tensor] | None:
    """Return the id that fills the ends of rows and hardly occurs elsewhere, and where it does."""
    pad = int(ids[:, -1].mode().values)
    is_padding = (ids == pad).flip(1).cummin(1).values.flip(1)
    lengths = is_padding.sum(1)
    is_elsewhere = ((ids == pad) & ~is_padding).sum() > 0.02 * is_padding.sum()
    if is_elsewhere or (lengths > 1).sum() < max(len(ids) / 4, 2) or len(lengths.unique()) < 2:
        return None
    return pad, is_padding


def _masks(batch: BatchRecord, ids: Tensor, *, is_causal: bool) -> Iterator[Incident]:
    for call in batch.trace or ():
        for name, record in call.arguments.items():
            is_mask = name == "attention_mask" or name.endswith("key_padding_mask")
            mask = record.whole if is_mask and isinstance(record, TensorRecord) else None
            rows = ids if mask is None or mask.shape == ids.shape else ids.T
            if mask is None or mask.shape != rows.shape or (pad := _padding(rows)) is None:
                continue
            hidden = mask.cpu() == 0 if name == "attention_mask" else mask.cpu() != 0
            meaning = "1 for real tokens" if name == "attention_mask" else "True for padding"
            if hidden.equal(~pad[1]):
                what = f"{name} is inverted: it hides the real tokens, and shows the padding."
            elif not (hidden.any() or is_causal):  # causal attention never gets to the padding
                what = (
                    f"{name} hides nothing, but {pad[1].float().mean():.0%} of the tokens are "
                    f"padding (id {pad[0]}), which the model attends to."
                )
            else:
                return
            yield finding("padding", what, call.line, f"The mask must be {meaning}.")
            return


def _padded_labels(batch: BatchRecord, loss: TracedCall) -> Iterator[Incident]:
    labels, size = _labels(loss), batch.size or 0
    assert labels is not None
    is_weighed = loss.arguments["reduction"] == "none" or loss.arguments["weight"] is not None
    has_sequences = size >= 4 and labels.numel() >= 4 * size and not labels.numel() % size
    if is_weighed or labels.ndim > 2 or not has_sequences:
        return
    pad = _padding(labels.reshape(size, -1))
    if pad and pad[0] != loss.arguments["ignore_index"] and (share := pad[1].float().mean()) > 0.5:
        what = f"{share:.0%} of the labels are padding (id {pad[0]}), and {loss.name} counts them."
        fix = f"Pass ignore_index={pad[0]}, or label them -100."
        yield finding("padding", what, loss.line, fix)
