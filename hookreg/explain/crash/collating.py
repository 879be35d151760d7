"""Finding the samples that keep a batch from being collated."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hookreg.core.errors import some
from hookreg.explain.crash.scene import Crash


def odd_samples(crash: Crash, samples: Mapping[int, Any]) -> list[str] | None:
    """Explain a collate error by the samples that differ from the rest in shape or type.

    They count only if the batch collates without them.
    """

    def error_of(indices: Iterable[int]) -> Exception | None:
        try:
            crash.collate([copy.deepcopy(samples[index]) for index in indices])
        except Exception as error:
            return error
        return None

    if not crash.is_like(error_of(samples)):
        return None
    forms = {index: dict(_form(sample)) for index, sample in samples.items()}
    suspects: dict[tuple[int, ...], list[str]] = {}
    uneven = None
    for path in dict.fromkeys(path for form in forms.values() for path in form):
        by_index = {index: form.get(path, "missing") for index, form in forms.items()}
        (usual, count), *others = Counter(by_index.values()).most_common()
        part = f"sample{path}" if path else "the sample"
        odd = tuple(index for index, form in by_index.items() if form != usual)
        if not others or error_of(index for index in samples if index not in odd):
            continue
        if count > len(samples) / 2:
            difference = f"{part} is {by_index[odd[0]]}, and {usual} in the other {count}"
            suspects.setdefault(odd, []).append(difference)
        elif uneven is None and crash.says("size|shape|stack|collate|resiz"):
            uneven = f"{part} is {some(f'{form} in {x}' for x, form in by_index.items())}"
    for odd in sorted(suspects, key=len):
        rest = [index for index in samples if index not in odd]
        if all(error_of([*rest, index]) for index in odd):
            crash.read_samples = list(odd)
            return [
                f"{crash.who_with_verb('differs', 'differ')} in shape or type: "
                f"{'; '.join(suspects[odd][:2])}.",
                "Convert, resize or pad the samples, so that all have one shape and type.",
            ]
    if uneven is None:
        return None
    return [
        f"The samples differ in shape or type: {uneven}.",
        "Resize or pad them as they are read, or give a DataLoader a collate_fn that does.",
    ]


def _form(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield the path of each part of a sample, with the type and shape that collating compares."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        yield path, f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    elif isinstance(value, list | tuple):
        yield path, f"a sequence of {len(value)}"
        for index, item in enumerate(value[:16]):
            yield from _form(item, f"{path}[{index}]")
    elif isinstance(value, Mapping):
        yield path, "a mapping"
        for key, item in value.items():
            yield from _form(item, f"{path}[{key!r}]")
    else:
        yield path, "a number" if isinstance(value, int | float) else type(value).__name__
