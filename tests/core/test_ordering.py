import itertools
import random

import pytest
from support import checkpoints, hook, load, train, write

import hookreg
from hookreg import ConfigError, Stage
from hookreg.core.ordering import order_hooks


def names(hooks):
    return [each.name for each in order_hooks(hooks)]


def test_stage_decides_and_then_name():
    hooks = [hook("a", stage=Stage.SAVE), hook("c"), hook("b"), hook("d", stage=Stage.PREPARE)]
    assert names(hooks) == ["d", "b", "c", "a"]


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ({"a": {"after": ["c"]}}, "bcad"),
        ({"d": {"before": ["b"]}}, "adbc"),
        ({"d": {"before": "b"}, "c": {"before": "d"}}, "acdb"),
        ({"b": {"after": ["a"], "before": ["d"]}}, "abcd"),
        ({"b": {"before": ["a"]}, "a": {"after": ["d"]}}, "bcda"),
        ({"a": {"after": ["off"]}}, "abcd"),
    ],
)
def test_a_declaration_moves_the_hook_that_makes_it(declared, expected):
    assert "".join(names([hook(name, **declared.get(name, {})) for name in "abcd"])) == expected


def test_a_cycle_names_its_members():
    hooks = [hook("x", after=["y"]), hook("y", after=["z"]), hook("z", after=["x"]), hook("free")]
    with pytest.raises(ConfigError, match=r"cycle: (\w -> ){3}\w\.$"):
        order_hooks(hooks)


@pytest.mark.parametrize("seed", range(5))
def test_any_satisfiable_declarations_hold_in_any_input_order(seed):
    draw = random.Random(seed)
    for _ in range(100):
        witness = draw.sample("abcdefghij", draw.randint(1, 10))
        hooks = [
            hook(
                name,
                stage=draw.choice(list(Stage)),
                after=[other for other in witness[:index] if draw.random() < 0.15],
                before=[other for other in witness[index + 1 :] if draw.random() < 0.15],
            )
            for index, name in enumerate(witness)
        ]
        order = names(hooks)
        assert sorted(order) == sorted(witness)
        assert names(draw.sample(hooks, len(hooks))) == order
        for each in hooks:
            assert all(order.index(other) < order.index(each.name) for other in each.after)
            assert all(order.index(other) > order.index(each.name) for other in each.before)


@pytest.mark.parametrize("seed", range(5))
def test_one_sided_declarations_leave_other_hooks_in_order(seed):
    draw = random.Random(seed)
    for _ in range(100):
        plain = [hook(name, stage=draw.choice(list(Stage))) for name in "acegi"]
        movers = [
            hook(name, stage=draw.choice(list(Stage)), **{side: draw.sample("acegi", 2)})
            for name in "bdf"
            for side in [draw.choice(["before", "after"])]
        ]
        assert [name for name in names(plain + movers) if name in "acegi"] == names(plain)


@pytest.mark.parametrize(
    "entries", list(itertools.permutations(["+HOOKS.checkpoint=true", "+HOOKS.counter=true"]))
)
def test_the_checkpoint_holds_what_other_hooks_did_in_the_same_event(entries):
    @hookreg.register_hook("counter")
    class Counter(hookreg.Hook):
        count = 0

        def on_phase_end(self, task):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    train("OPTIMIZER.num_epochs=3", *entries)
    assert [load(path)["ranks"][0]["hooks"]["counter"] for path in checkpoints()] == [
        {"count": count} for count in (1, 2, 3)
    ]


def test_a_hook_after_the_checkpoint_finds_the_file():
    seen = []
    upload = hook(after=["checkpoint"], on_phase_end=lambda _: seen.append(checkpoints()[-1].name))
    train(hooks=[upload])
    assert seen == ["step_000000006.pt", "step_000000012.pt"]


def test_the_order_is_printed_and_a_cycle_refused_without_training(command, tmp_path):
    write(
        "mine.py",
        """
        import hookreg

        for name in ("upload", "sparsify", "quantize"):
            hookreg.register_hook(name)(
                type(name, (hookreg.Hook,), {"on_phase_end": lambda self, task: None})
            )
        """,
    )
    overrides = [
        "IMPORTS=[mine.py]",
        "+HOOKS.upload.after=[checkpoint]",
        "+HOOKS.sparsify.before=[quantize]",
        "+HOOKS.quantize=true",
    ]
    status, out, _ = command("hooks", *overrides)
    assert status == 0
    assert "sparsify, quantize, metrics, checkpoint, upload" in out
    assert "+HOOKS.early_stopping=true" in out

    status, _, err = command(
        "train", *overrides, "+HOOKS.sparsify.after=[upload]", "+HOOKS.checkpoint.after=quantize"
    )
    assert status == 2
    assert all(name in err for name in ("cycle", "sparsify", "quantize", "checkpoint", "upload"))
    assert not (tmp_path / "outputs").exists()


def test_naming_a_hook_that_is_off_is_harmless_but_a_typo_is_not():
    assert train(hooks=[hook(after=["early_stopping", "from_another_package"])]).iteration == 12
    with pytest.raises(ConfigError, match="Did you mean checkpoint"):
        train(hooks=[hook(after=["checkpiont"])])
    with pytest.raises(ConfigError, match=r"HOOKS\.progress\.after: there is no hook other"):
        train("+HOOKS.progress.after=[other]")
