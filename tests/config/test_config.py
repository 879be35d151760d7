from pathlib import Path

import pytest
import torch
import yaml
from support import SHORT, lines, make_net, make_task, write

import hookreg
from hookreg import ConfigError
from hookreg.config.search_path import CONF


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("LOG_FREQUENZY=2", "LOG_FREQUENZY is not a valid key. Did you mean LOG_FREQUENCY?"),
        ("+LOG_FREQUENZY=2", "Did you mean LOG_FREQUENCY?"),
        ("++checkpoint.dir=x", "Did you mean CHECKPOINT.DIR?"),
        ("+KEEP_LAST=2", "Did you mean CHECKPOINT.KEEP_LAST?"),
        ("lr=0.1", "Did you mean OPTIMIZER.lr?"),
        ("optimizer=adamw", "Did you mean OPTIMIZER?"),
        ("experimnt=fashion_mnist", "Did you mean experiment?"),
        ("OPTIMIZER.LR=0.1", "Did you mean OPTIMIZER.lr?"),
        ("OPTIMIZER.num_epoch=1", "Did you mean OPTIMIZER.num_epochs?"),
        ("+OPTIMIZER.betas=[0.9,0.9]", "OPTIMIZER.betas is not a valid key"),
        ("+MODEL.NET.hiden=[4]", "Did you mean MODEL.NET.hidden?"),
        ("+DATA.TRAIN.BATCHSIZE=4", "Did you mean DATA.TRAIN.BATCHSIZE_PER_REPLICA?"),
        ("+LOSS.label_smoothing=0.1", "Did you mean LOSS.cross_entropy.label_smoothing?"),
        ("+METERS.top5={name:accuracy,top_k:5}", "Did you mean METERS.top5.topk?"),
        ("+HOOKS.PERF_STAT.ROLLING_BTIME_FREQ=5", "mean HOOKS.PERF_STATS.ROLLING_BTIME_FREQ?"),
        ("+HOOKS.progress.every=5", "Set LOG_FREQUENCY"),
        ("HOOKS.early_stopping.patience=5", "write +HOOKS.early_stopping.patience="),
        ("HOOKS.early_stopping.patiense=5", "Did you mean HOOKS.early_stopping.patience?"),
        ("--multirun OPTIMIZER.lrr=1,2", "Did you mean OPTIMIZER.lr?"),
        ("OPTIMIZER=adam", "Did you mean adamw?"),
        ("HOOKS=[early_stoping]", "Did you mean early_stopping?"),
        ("HOOKS=[nan]", "reads words such as nan"),
        ("HOOKS=null", "HOOKS=[] chooses none"),
        ("MODEL.NET.name=MLP", "Did you mean mlp?"),
        ("LOSS.name=crossentropy", "Did you mean cross_entropy?"),
        ("+MODEL.NET._target_=torch.nn.Linear", "MODEL=custom +MODEL.NET._target_="),
        ("MODEL=custom", "MODEL.NET is empty"),
        ("MODEL=custom +MODEL.NET._target_=torch.nn.Linaer", "Did you mean Linear?"),
        ("MODEL=custom +MODEL.NET._target_=nowhere.Net", "there is no module nowhere"),
        ("MODEL=custom +MODEL.NET._target_=torch.nn.Linear", "MODEL.NET.in_features is required"),
        ("OPTIMIZER/lr_schedule=multistep", "OPTIMIZER.lr_schedule.milestones is required"),
        ("OPTIMIZER.lr=2**16", "OPTIMIZER.lr: '2**16' is not valid"),
        ("OPTIMIZER.lr=nan", "OPTIMIZER.lr: nan is not valid"),
        ("OPTIMIZER.lr=-1", "OPTIMIZER.lr: -1 is not valid"),
        ("OPTIMIZER.lr=0.1,0.2", "--multirun"),
        ("OPTIMIZER.lr=${USER.rate}", "OPTIMIZER.lr: Interpolation key 'USER.rate' not found"),
        ("OPTIMIZER.num_epochs=1.5", "OPTIMIZER.num_epochs: 1.5"),
        ("OPTIMIZER.num_epochs=true", "OPTIMIZER.num_epochs: true"),
        ("OPTIMIZER.max_iterations=None", "Write null"),
        ("CHECKPOINT.DIR=None", "Write null"),
        ("CHECKPOINT.DIR=", "the path is empty"),
        ("CHECKPOINT.DIR=1.10", "quote it"),
        ("CHECKPOINT.DIR=a[1", "\"CHECKPOINT.DIR='a[1'\""),
        ("CHECKPOINT=3", "CHECKPOINT is a section"),
        ("CHECKPOINT.INIT_FROM=missing.pt", "there is no file missing.pt"),
        ("TEST_MODEL=flase", "TEST_MODEL: 'flase' is not valid"),
        ("AMP.dtype=bfloat16", "AMP.dtype: 'bfloat16'"),
        ("MACHINE.DEVICE=gpu", "MACHINE.DEVICE: gpu cannot be used"),
        ("MACHINE.DEVICE=cuda:99", "MACHINE.DEVICE: cuda:99 cannot be used"),
        ("IMPORTS=[absent.py]", "there is no file"),
        ("TASK=pathlib.Path", "not a subclass of hookreg.Task"),
        ("DATA=fashion_mnist", "DATA.ROOT is required"),
        ("--config-dir absent", "does not exist"),
        ("--config-name absent", "Cannot find primary config 'absent'"),
        ("TEST_ONLY=true CHECKPOINT.DIR=typo", "TEST_ONLY has no weights to test"),
        ("SEED_VALUE=5000000000", "SEED_VALUE: 5000000000 is not valid"),
        ("MODEL.COMPILE={backend:nope}", "MODEL.COMPILE: Invalid backend"),
        ("MODEL.NET.hidden=64", "in brackets: [64]"),
        ("OPTIMIZER.lr_schedule=cosine", "Choose with OPTIMIZER/lr_schedule=cosine"),
        ("OPTIMIZER.name=adamw", "use OPTIMIZER=adamw"),
        ("+MODEL=convnet", "write MODEL=... with no +"),
        ("+HOOKS.patience=3", "HOOKS.early_stopping.patience"),
        ("LOSS=custom +LOSS._target_=torch.nn.functional.mse_loss", "+LOSS._partial_=true"),
        ("+DATA.TEST.DATASET.transform={_target_:torch.nn.ReLU,inplace:flase}", "inplace: 'flase'"),
        ("HOOKS.CHECK_NANS=false", "Did you mean HOOKS.CHECK_NAN?"),
        ("+HOOKS.CHECK_NANS=false", "Did you mean HOOKS.CHECK_NAN?"),
        ("+HOKS.CHECK_NAN=false", "Did you mean HOOKS.CHECK_NAN?"),
        ("HOOKS.CHECK_NAN=flase", "HOOKS.CHECK_NAN: 'flase' is not valid"),
        ("+HOOKS.check_nan=false", "turned on and off by HOOKS.CHECK_NAN"),
        ("+HOOKS.check_nan.action=skip", "Set HOOKS.NAN.ACTION"),
        ("AMP.loss_scale=dinamic", "AMP.loss_scale: 'dinamic' is not valid"),
        ("AMP.loss_scale={init:4}", "Did you mean AMP.loss_scale.init_scale?"),
        ("AMP.loss_scale={growth_factor:0.5}", "AMP.loss_scale.growth_factor: 0.5"),
        ("AMP.loss_scale={min_scale:1e9}", "AMP.loss_scale: min_scale must not be above"),
        ("epochs", "is not an override"),
        ("+USER.x=" + "[" * 500 + "]" * 500, "over the limit of 32 levels"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_input_gets_a_short_message_and_starts_nothing(command, tmp_path, overrides, expected):
    status, _, err = command("train", *overrides.split())
    assert expected in err
    assert status == 2
    assert len(err.splitlines()) <= 5 and "Traceback" not in err
    assert {path.name for path in tmp_path.rglob("*.*")} <= {"multirun.yaml"}


def test_values_arrive_with_their_declared_type():
    cfg = hookreg.compose(["TEST_MODEL=off", "OPTIMIZER.lr='1e-4'", "OPTIMIZER.max_iterations=1e3"])
    assert cfg.TEST_MODEL is False
    assert type(cfg.OPTIMIZER.max_iterations) is int
    assert hookreg.build_task(cfg).optimizer.param_groups[0]["lr"] == 1e-4


@pytest.mark.parametrize(
    "path", ["epoch=1-step=9.ckpt", r"C:\Program Files (x86)\a", "données/run", "a b/it;s#1"]
)
def test_ordinary_paths_need_no_quotes(path):
    assert path == hookreg.compose([f"CHECKPOINT.DIR={path}"]).CHECKPOINT.DIR


def test_a_tilde_is_the_home_folder_and_file_names_have_no_equals(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert command("train", SHORT[0], "CHECKPOINT.DIR=~/runs").status == 0
    names = [path.name for path in (tmp_path / "home/runs").rglob("*")]
    assert "metrics.jsonl" in names and not any("=" in name for name in names)


def test_the_config_is_checked_again_after_the_user_edits_it():
    cfg = hookreg.compose()
    cfg.OPTIMIZER.accumulate_steps = "many"
    with pytest.raises(ConfigError, match=r"OPTIMIZER\.accumulate_steps"):
        hookreg.build_task(cfg)


def test_changing_the_optimizer_changes_nothing_else():
    sgd, adamw = (hookreg.compose([f"OPTIMIZER={name}"]) for name in ("sgd", "adamw"))
    assert "momentum" not in adamw.OPTIMIZER
    for key in ("num_epochs", "accumulate_steps", "lr_schedule", "regularize_bn"):
        assert sgd.OPTIMIZER[key] == adamw.OPTIMIZER[key]


@pytest.mark.parametrize(
    "path", sorted(CONF.glob("*/**/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}"
)
def test_every_shipped_option_is_valid(path):
    group = path.parent.relative_to(CONF).as_posix()
    needed = ["OPTIMIZER.lr_schedule.milestones=[1]"] if path.stem == "multistep" else []
    if path.stem in ("mlflow", "wandb"):  # the light environment has no client
        needed = [f"+HOOKS.{path.stem}.enabled=false"]
    assert hookreg.default_hook_generator(hookreg.compose([f"{group}={path.stem}", *needed]))


def test_help_lists_the_groups_and_the_users_options(command):
    write("conf/MODEL/mine.yaml", "NET: {name: mlp}")
    status, out, _ = command("train", "--config-dir", "conf", "--help")
    assert status == 0
    assert "MODEL: convnet, custom, gan, gpt, mine, mlp" in out
    assert all(f"\n{group}: " in out for group in ("DATA", "LOSS", "AMP", "HOOKS", "experiment"))


def test_flags_and_overrides_mix_in_any_order(command):
    status, out, _ = command("train", "OPTIMIZER=adamw", "--cfg", "job", "OPTIMIZER.lr=0.5")
    assert (status, yaml.safe_load(out)["OPTIMIZER"]["lr"]) == (0, 0.5)


def test_a_saved_config_trains_the_same_run_again(command):
    literal = r"+USER.text='\${kept}'"
    assert command("train", "MODEL=convnet", "SEED_VALUE=5", literal, *SHORT).status == 0
    again = ["--config-dir", "run", "--config-name", "config", "CHECKPOINT.DIR=again"]
    assert command("train", *again).status == 0
    assert lines("again/metrics.jsonl") == lines("run/metrics.jsonl")
    assert Path("again/config.yaml").read_text().count(r"\${kept}") == 1


def test_keys_that_are_set_but_inactive_get_a_notice():
    assert hookreg.build_task(hookreg.compose()).notices == make_task().notices == []
    net = make_net()
    notices = make_task(
        "OPTIMIZER.lr=0.3",
        "MODEL.NET.dropout=0.5",
        "OPTIMIZER.max_iterations=4",
        "OPTIMIZER.num_epochs=4",
        "TEST_EVERY_NUM_ITERS=2",
        "+HOOKS.checkpoint=false",
        "CHECKPOINT.BEST_METRIC=loss",
        model=net,
        optimizer=torch.optim.SGD(net.parameters()),
    ).notices
    assert {notice.partition(":")[0] for notice in notices} == {
        "OPTIMIZER.lr",
        "MODEL.NET.dropout",
        "OPTIMIZER.num_epochs",
        "TEST_EVERY_NUM_ITERS",
        "CHECKPOINT.BEST_METRIC",
    }
