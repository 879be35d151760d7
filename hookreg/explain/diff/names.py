"""Matching two models whose names differ by a wrapper, a prefix or a renaming."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from difflib import SequenceMatcher
from itertools import takewhile

from hookreg.explain.diff.recording import State, Update


def owner_of(name: str) -> str:
    """Return the name of the module that has a parameter, a buffer or another module."""
    return name.rpartition(".")[0]


def _leaf_of(name: str) -> str:
    return name.rpartition(".")[2]


class Names:
    """Maps the names of the first run's parameters, buffers and modules to the second run's."""

    def __init__(self, a: Update, b: Update) -> None:
        self._a, self._b = a.parameters, b.parameters
        self.known = a.modules.keys()
        self.parameters: dict[str, str] = {}
        short, other = _without_prefix(self._a), _without_prefix(self._b)
        if short.keys() == other.keys():
            self.parameters = {name: other[key] for key, name in short.items()}
        else:
            self._match_renamed({name: other[key] for key, name in short.items() if key in other})
        self.modules = {owner_of(x): owner_of(y) for x, y in self.parameters.items()}
        self._match_parents(a, b)
        twins = {name: self._twin(name) for name in a.buffers}
        self.buffers = {name: twin for name, twin in twins.items() if twin in b.buffers}

    def _match_renamed(self, namesakes: Mapping[str, str]) -> None:
        """Match by equal values, then by the order of use, and only then by name."""
        self._match_by_values()
        owners = {owner_of(x): owner_of(y) for x, y in self.parameters.items()}
        self._take({x: f"{owners.get(owner_of(x))}.{_leaf_of(x)}" for x in self._a})
        shapes = [[tuple(x.before.shape) for x in side.values()] for side in self.unmatched()]
        if shapes[0] != shapes[1]:
            self._take(namesakes)
        first, second = self.unmatched()
        shapes = [[tuple(x.before.shape) for x in side.values()] for side in (first, second)]
        names, twins = list(first), list(second)
        matcher = SequenceMatcher(None, shapes[0], shapes[1], autojunk=False)
        for i, j, size in matcher.get_matching_blocks():
            self._take(dict(zip(names[i : i + size], twins[j : j + size], strict=True)))

    def _match_by_values(self) -> None:
        """Pair the parameters that have the same bits and shape, if no third has them too."""
        keys = [
            {name: (x.before.checksum, *x.before.shape) for name, x in side.items()}
            for side in self.unmatched()
        ]
        counts = Counter(x for side in keys for x in side.values())
        twins = {x: name for name, x in keys[1].items() if counts[x] == 2}
        self._take({name: twins[x] for name, x in keys[0].items() if x in twins})

    def _take(self, proposed: Mapping[str, str]) -> None:
        """Accept the pairs of parameters that are still free and have one shape."""
        first, second = self.unmatched()
        for name, twin in proposed.items():
            is_free = name in first and twin in second
            if is_free and first[name].before.shape == second[twin].before.shape:
                self.parameters[name] = twin
                del second[twin]

    def unmatched(self) -> tuple[dict[str, State], dict[str, State]]:
        """Return, for each of the two runs, its parameters that have no counterpart yet."""
        taken = set(self.parameters.values())
        first = {name: x for name, x in self._a.items() if name not in self.parameters}
        return first, {name: x for name, x in self._b.items() if name not in taken}

    def _match_parents(self, a: Update, b: Update) -> None:
        """Match the modules without parameters of their own, where the names show the way."""
        for name, twin in list(self.modules.items()):
            while _leaf_of(name) == _leaf_of(twin) and owner_of(name) and owner_of(twin):
                name, twin = owner_of(name), owner_of(twin)
                self.modules.setdefault(name, twin)
        taken = set(self.modules.values())
        for name in sorted(a.modules, key=len):
            twin = self._twin(name)
            # The numbers in a Sequential shift when a layer is added.
            is_alike = _children(a, owner_of(name)) == _children(b, owner_of(twin))
            if twin in b.modules and twin not in taken and (is_alike or not name[-1].isdigit()):
                self.modules.setdefault(name, twin)

    def _twin(self, name: str) -> str:
        return f"{self.modules.get(owner_of(name))}.{_leaf_of(name)}"


def _children(update: Update, name: str) -> object:
    return update.modules.get(name, {}).get("_children")


def _without_prefix(parameters: Mapping[str, State]) -> dict[str, str]:
    """Return the full names by what is left of them without the modules that all begin with."""
    paths = {name: name.split(".") for name in parameters}
    levels = zip(*(path[:-1] for path in paths.values()), strict=False)
    depth = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    return {".".join(path[depth:]): name for name, path in paths.items()}
