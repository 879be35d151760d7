"""Mistakes at which Hydra or torch would crash get a message."""

import pytest
from support import SHORT, write

import hookreg
from hookreg import ConfigError


@pytest.mark.parametrize(
    ("defaults", "cause"),
    [
        ("[override /HOOKS: [ema], /METERS: x]", "'override /HOOKS' comes before '/METERS'"),
        ("[override /MODEL: mlp, /HOOKS: [ema]]", "Overrides go at the end"),
        ("{override /MODEL: mlp}", "defaults must be a list"),
        ("", "defaults must be a list"),
        ("[{override /MODEL: mlp, override /AMP: bf16}]", "is not an entry"),
        ("[override /MODEL:mlp]", "needs a colon and a space"),
        ("[override /MODEL: 18]", "Quote a name"),
        ("[/OPTIMIZER: {lr: 1}]", "Keys are set below"),
    ],
)
def test_a_bad_defaults_list_is_named(command, defaults, cause):
    path = write("conf/experiment/mine.yaml", f"# @package _global_\ndefaults: {defaults}")
    status, _, err = command("train", "--config-dir", "conf", "experiment=mine")
    assert status == 2 and str(path) in err and cause in err


def test_files_that_include_each_other_are_refused():
    write("conf/experiment/a.yaml", "defaults: [b]")
    write("conf/experiment/b.yaml", "defaults: [a]")
    with pytest.raises(ConfigError, match="includes itself"):
        hookreg.compose(["experiment=a"], config_dir="conf")


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("MODEL=18", "the group MODEL takes the names of its files"),
        ("experiment=null", "experiment=[] chooses none"),
        ("+experiment=[1]", "Quote such a name"),
        ("MODEL.NET.hidden.first=3", "cannot compose the config with MODEL.NET.hidden.first=3"),
    ],
)
def test_a_bad_override_is_named(command, override, cause):
    status, _, err = command("train", override)
    assert status == 2 and cause in err


def test_an_error_of_the_users_code_keeps_its_type(command):
    write("nets.py", "def net():\n    raise KeyError('mine')")
    with pytest.raises(KeyError, match="mine"):
        command("train", "MODEL=custom", "+MODEL.NET._target_=nets.net")


WRAPPERS = """
    import torch

    class Twice:
        def __init__(self, data):
            self.data = data

        def __len__(self):
            return 2 * len(self.data)

        def __getitem__(self, index):
            return self.data[index // 2]

    def frozen(net: torch.nn.Module):
        return net

    def by_name(data):
        return [(torch.zeros(len(data["name"])), 1)]
"""


def with_data(spec):
    write("wrappers.py", WRAPPERS)
    return "train", "DATA=custom", f"+DATA.TRAIN.DATASET={{_target_:{spec}}}", *SHORT


@pytest.mark.parametrize(
    "spec",
    [
        "torch.utils.data.Subset,dataset:{name:digits},indices:[0,1]",
        "torch.utils.data.ConcatDataset,datasets:[{name:digits}]",
        "torch.utils.data.DataLoader,_args_:[{name:digits}]",
        "wrappers.Twice,data:{name:digits}",
    ],
)
def test_a_built_in_name_inside_a_target_is_refused_with_what_to_write(command, spec):
    status, _, err = command(*with_data(spec))
    assert status == 2 and "{_target_: hookreg.components.data.digits, split: train}" in err
    advised = spec.replace("name:digits", "_target_:hookreg.components.data.digits,split:train")
    assert command(*with_data(advised)).status == 0


def test_a_built_in_network_inside_a_target_is_refused(command):
    write("wrappers.py", WRAPPERS)
    net = "+MODEL.NET={_target_:wrappers.frozen,net:{name:mlp}}"
    status, _, err = command("train", "MODEL=custom", net)
    assert status == 2 and "MODEL.NET.net: among a target's arguments" in err


def test_a_target_may_read_such_a_mapping_itself(command):
    assert command(*with_data("wrappers.by_name,data:{name:digits}")).status == 0


def test_the_installed_package_is_not_searched_for_groups(command):
    """Its conf/ is inside it, so --help would list MODEL and conf/MODEL."""
    status, out, _ = command("train", "--cfg", "hydra", "--package", "hydra.runtime.config_sources")
    assert status == 0 and "provider: hookreg" in out and "provider: main" not in out
