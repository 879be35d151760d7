"""Why an operation has given a NaN or an infinity: a domain, a slope, an overflow, a divergence."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hookreg._internal.finite import is_plain, largest_magnitude
from hookreg.core.history import History

HUGE = 1e12  # an operand beyond it is the fault, whatever the operation
_EPSILON = "Add a small epsilon inside it, or clamp its input."
_INSIDE = "Rounding takes even a cosine there, so clamp its input to just inside the ends."
# Each function's domain, whether the ends belong to it, and the fix.
_DOMAINS: dict[str, tuple[float, float, bool, str]] = {
    **dict.fromkeys(("log", "log2", "log10"), (0, math.inf, False, _EPSILON)),
    "log1p": (-1, math.inf, False, _EPSILON),
    "sqrt": (0, math.inf, True, "Clamp its input. Rounding can make even a variance negative."),
    "rsqrt": (0, math.inf, False, _EPSILON),
    **dict.fromkeys(("acos", "asin", "arccos", "arcsin"), (-1, 1, True, _INSIDE)),
    **dict.fromkeys(("atanh", "arctanh", "erfinv"), (-1, 1, False, _INSIDE)),
    **dict.fromkeys(("acosh", "arccosh"), (1, math.inf, True, _INSIDE)),
    "logit": (0, 1, False, _INSIDE),
}
_AT_ZERO = f"has an infinite slope at 0, and was given 0. {_EPSILON}"
_SLOPES = {
    "sqrt": f"The square root {_AT_ZERO}",
    "pow": f"A power below 1 {_AT_ZERO}",
    "log": f"The logarithm {_AT_ZERO}",
    "std": "std has no slope where all values are equal. Use (var + eps).sqrt().",
    "div": "The slope of a division is infinite where the divisor is 0, or nearly.",
    "atan2": "atan2 has no slope where both inputs are 0, or nearly. Add a small epsilon to one.",
    **dict.fromkeys(
        ("acos", "asin", "acosh", "atanh", "arccos", "arcsin", "arccosh", "arctanh"),
        "Its slope is infinite at the ends of its domain. Clamp its input to just inside them.",
    ),
    **dict.fromkeys(
        ("eigh", "svd", "eig"),
        "Its slope is infinite where two eigenvalues or singular values are equal.",
    ),
}
_DIVISIONS = ("div", "truediv", "true_divide", "divide", "rdiv", "rtruediv", "reciprocal")


def why_value(name: str, arguments: Sequence[Any], result: Tensor | None) -> str | None:
    """Return why an operation's finite arguments give a result that is not, if that shows."""
    name = name.strip("_")
    given = [x.detach() for x in arguments if isinstance(x, Tensor) and is_plain(x)]
    first = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None
    if first is not None and not first.numel():
        return f"{name} was given no values, as when a mask selects nothing. Skip that case."
    sizes = {x.numel() if x is not None else -1 for x in (first, result)}
    if name in ("std", "var") and len(sizes) == 1:
        return f"{name} of a single value divides by 0. Skip that case, or use correction=0."
    if name in _DOMAINS and given and (reason := _left_domain(name, given[0])):
        return reason
    if name in _DIVISIONS and (reason := _zero_divisor(name, arguments)):
        return reason
    if name == "pow" and given and (reason := _bad_power(*arguments[:2])):
        return reason
    if name in ("kl_div", "xlogy") and len(given) > 1 and (least := given[1].min()) < 0:
        return f"Its target holds probabilities, but goes down to {least:.3g}. Check what gives it."
    if name in ("lgamma", "digamma") and given and (least := given[0].min()) <= 0:
        return f"{name} is infinite at 0, and was given {least:.3g}. {_EPSILON}"
    if "ctc_loss" in name:
        return "A target is too long for its input, so no alignment exists. Check the lengths."
    return _overflow(name, given, result)


def why_masked(name: str) -> str | None:
    """Return why an operation gives a NaN for the minus infinity of a mask."""
    if "softmax" in name and "backward" not in name:
        return "A row is masked in every position, so its softmax is 0/0. Leave one position open."
    if name in ("cross_entropy", "nll_loss", "nll_loss_forward"):
        return "A target is a class that a mask has ruled out."
    if name.strip("_") == "mul":
        return "0 times infinity is NaN. Mask with a large finite number, or use torch.where."
    return None


def why_slope(name: str, arguments: Sequence[Any]) -> str | None:
    """Return why the backward pass of an operation, or of an autograd node, is not finite.

    `arguments` are the operation's, or those of the step of its derivative that has failed.
    """
    name = name.partition("Backward")[0].lower().removeprefix("linalg").strip("_")
    given = [x.detach() for x in arguments if isinstance(x, Tensor) and is_plain(x)]
    if name == "pow" and given and given[0].min() < 0:
        return "A power of a negative base has no slope for this exponent. Clamp the base at 0."
    if name == "pow" and not (given and (given[0] == 0).any()):
        return None
    return _SLOPES.get(name) if (largest_magnitude(given) or 0) < HUGE else None


def _left_domain(name: str, values: Tensor) -> str | None:
    low, high, is_closed, fix = _DOMAINS[name]
    least, most = (float(x) for x in values.aminmax())
    worst = least if least < low or (least == low and not is_closed) else most
    if low < worst < high or (is_closed and worst in (low, high)):
        return None
    if name.startswith("log") and worst == 0 and most <= 1:
        fix = "If it is a probability, use log_softmax or logsigmoid of the scores, or clamp it."
    elif name.startswith("log") and worst < low:
        fix = "Give it a quantity that cannot be negative, as from softplus or exp."
    domain = f"from {low:g} to {high:g}" if high < math.inf else f"above {low:g}"
    if is_closed and high == math.inf:
        domain = f"from {low:g} up"
    return f"{name} is defined {domain}, and was given {worst:.9g}. {fix}"


def _zero_divisor(name: str, arguments: Sequence[Any]) -> str | None:
    is_first = name in ("reciprocal", "rdiv", "rtruediv")
    if not (divisor := torch.as_tensor(arguments[0 if is_first else 1])).eq(0).any():
        return None
    both = not is_first and bool((torch.as_tensor(arguments[0]).eq(0) & divisor.eq(0)).any())
    narrow = " An epsilon below 6e-8 is 0 in float16." * (divisor.dtype is torch.float16)
    return f"It divides {'0 ' * both}by zero. Add an epsilon to the divisor, or clamp it.{narrow}"


def _bad_power(base: Any, exponent: Any = 1) -> str | None:
    base, exponent = torch.as_tensor(base), torch.as_tensor(exponent)
    if ((base < 0) & (exponent != exponent.round())).any():
        return (
            f"A negative base, down to {base.min():.3g}, has no fractional power. Clamp it at 0, "
            "or take its absolute value."
        )
    if ((base == 0) & (exponent < 0)).any():
        return f"It raises 0 to a negative power. {_EPSILON}"
    return None


def _overflow(name: str, given: list[Tensor], result: Tensor | None) -> str | None:
    if result is None or not is_plain(result) or not given:
        return None
    limit, kind = torch.finfo(result.dtype).max, str(result.dtype).removeprefix("torch.")
    if name in ("exp", "expm1", "sinh", "cosh") and (most := given[0].max()) > math.log(limit) - 1:
        return (
            f"{name} overflows {kind} above {math.log(limit):.0f}, and was given {most:.3g}. "
            "Subtract the maximum first, as softmax and logsumexp do, or clamp its input."
        )
    if result.dtype is torch.float16 and result.isinf().any():
        return "The result overflows float16, which ends at 65504. Use bfloat16 or float32 here."
    if result.isinf().any() or (largest_magnitude(given) or 0) > HUGE:
        is_product = any(part in name for part in ("mm", "mul", "pow", "conv", "mse", "prod"))
        return f"The result overflows {kind}." if is_product else None
    return None


def why_data(tensor: Tensor) -> str | None:
    """Return what the places of the bad values in a batch's tensor say of their source."""
    if not is_plain(tensor) or tensor.ndim < 2:
        return None
    is_bad = ~tensor.isfinite()
    kind = "NaN" if tensor.isnan().any() else "-inf" if tensor.isneginf().any() else "inf"
    suspects = {"-inf": "the logarithm of 0", "inf": "a division by zero or an overflow"}
    suspect = suspects.get(kind, "a missing value, a division by a zero spread, or an empty mean")
    fix = f"Look for {suspect} in the code that prepares it."
    rows = is_bad.flatten(1)
    if rows[rows.any(1)].all():
        return f"All values of those samples are {kind}. {fix}"
    for dim in dict.fromkeys((tensor.ndim - 1, 1)):
        columns = is_bad.transpose(0, dim).flatten(1)
        found = columns.any(1).nonzero().flatten().tolist()
        if 0 < len(found) <= min(4, len(columns) // 2):
            noun = ("column" if dim == tensor.ndim - 1 else "channel") + "s" * (len(found) > 1)
            extent = ", in every row" * bool(columns[found].all())
            return f"The {kind} is in {noun} {', '.join(map(str, found))}{extent}. {fix}"
    return f"It has {int(is_bad.sum()):,} values of {kind}. {fix}"


def lead_up(history: History) -> str | None:
    """Return the sentence on a loss that has grown by far in the updates before, if it has."""
    updates = [x for x in (*history.points, *history.recent) if math.isfinite(x.loss) and x.loss]
    if len(updates) < 2:
        return None
    last, best = updates[-1], min(updates, key=lambda x: abs(x.loss))
    start = best if abs(best.loss) > 1e-3 * abs(updates[0].loss) else updates[0]
    if not last.loss > 100 * max(abs(start.loss), abs(updates[0].loss) / 10, 0.1):
        return None
    rate = "" if math.isnan(last.rate) or not last.rate else f" of {last.rate:.3g}"
    return (
        f"The run had diverged: the loss went from {start.loss:.3g} at iteration {start.iteration} "
        f"to {last.loss:.3g} at {last.iteration}. Lower the learning rate{rate}, scale the inputs "
        "and targets, or clip the gradients."
    )
