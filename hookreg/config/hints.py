"""Which valid key an unknown one stands for, if any."""

from __future__ import annotations

from collections.abc import Iterable

from hookreg.core.errors import close_names, similarity


def unknown_key(key: str, valid: Iterable[str]) -> str:
    meant = key_meant(key, valid)
    return f"{key:.200} is not a valid key." + (f" Did you mean {meant}?" if meant else "")


def names_in(section: str, keys: Iterable[str]) -> list[str]:
    inside = (key.removeprefix(f"{section}.") for key in keys if key.startswith(f"{section}."))
    return list(dict.fromkeys(key.partition(".")[0] for key in inside))


def key_meant(key: str, valid: Iterable[str]) -> str | None:
    """One with a close last part in the sections written, or the only one of that name anywhere."""
    last, keys = _last(key), sorted(valid)
    nearby = [other for other in keys if _is_nearby(key, other)]
    names = close_names(last, map(_last, nearby))
    if not (candidates := [other for other in nearby if _last(other) in names]):
        elsewhere = [other for other in keys if _is_same_name(last, _last(other))]
        return elsewhere[0] if len(elsewhere) == 1 and _is_in_reach(key, elsewhere[0]) else None

    def score(other: str) -> float:
        # Of a key that both splits have, people mean the training one unless they say otherwise.
        is_for_training = ".TRAIN." in other and ".TEST." not in key.upper()
        return 2 * similarity(last, _last(other)) + similarity(key, other) + is_for_training / 20

    return max(candidates, key=score)


def _last(key: str) -> str:
    return key.rpartition(".")[2]


def _is_nearby(key: str, other: str) -> bool:
    """Whether it has each section that was written, or one that is close."""
    sections = other.split(".")[:-1]
    return _is_in_reach(key, other) and all(close_names(x, sections) for x in key.split(".")[:-1])


def _is_in_reach(key: str, other: str) -> bool:
    """A short word such as size says too little to name a key several sections further down."""
    return len(_last(key)) > 5 or other.count(".") <= key.count(".") + 1


def _is_same_name(written: str, name: str) -> bool:
    """Stricter than within a section, because there are many more to resemble by chance."""
    return written == name or ("_" in name and similarity(written, name) >= 0.9)
