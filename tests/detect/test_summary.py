"""The summary says what a run did, on the screen, in summary.json and in the report."""

import json
import re
from pathlib import Path

import pytest
import torch
from detector_cases import Job, Net, blobs
from every_host import RUN
from hosts import lightnings_own_warnings
from support import Crash, crash_at, hook, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import hookreg
from hookreg.core.incident import KINDS
from hookreg.runs.folder import summary
from hookreg.runs.report.page import report_page


def texts(topic, folder="run"):
    return [x["text"] for x in summary.read(Path(folder)) if x["topic"] == topic]


@lightnings_own_warnings
@pytest.mark.parametrize("host", ["runner", "attach", "watch", "Lightning"])
def test_each_host_says_the_same_facts(host, capsys):
    (model := Net()).first.requires_grad_(False)
    RUN[host](Job(model), ("CHECKPOINT.DIR=run",))
    assert "132 of 420 parameters train (frozen: " in texts("Model")[0]
    assert re.match(r"train: 512 samples, (shuffled, )?2 epochs; 16 for each", texts("Data")[0])
    assert re.match(r"cross_entropy \(mean\).*where chance is 1.39$", texts("Loss")[0])
    assert texts("Updates")[0].startswith("64 by SGD; learning rate 0.05; median gradient norm")
    assert "2 passes over 256 samples" in texts("Evaluation")[0]
    assert "".join(capsys.readouterr()).count("What the run did:") == 1


def test_ready_batches_are_not_counted_as_samples():
    batches = [(torch.randn(8, 4), torch.randint(3, [8])) for _ in range(5)]
    train(train_data=DataLoader(batches, batch_size=None))
    assert texts("Data")[0].startswith("train: 5 items, ")


def test_the_weights_movement_is_that_of_all_entries_and_not_of_the_norm_layers():
    torch.manual_seed(0)
    layers = nn.Linear(11, 128), nn.LayerNorm(128), nn.Linear(128, 128), nn.LayerNorm(128)
    model = nn.Sequential(*layers, nn.Linear(128, 1))
    first = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.AdamW(model.parameters())
    with hookreg.watch(["CHECKPOINT.DIR=run"]):
        for inputs in torch.randn(50, 32, 11):
            optimizer.zero_grad()
            F.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
            optimizer.step()
    moved = (nn.utils.parameters_to_vector(model.parameters()).detach() - first).norm()
    said = re.search(r"moved by about ([\d.]+)%", texts("Updates")[0])[1]
    assert float(said) / 100 == pytest.approx(float(moved / first.norm()), rel=0.3)


def test_a_scripts_terms_accumulation_clipping_rates_and_loads():
    with hookreg.watch(["CHECKPOINT.DIR=run"]) as run:
        net, state = Net(), Net().first.state_dict(prefix="first.")
        net.load_state_dict(state, strict=False)
        optimizer = torch.optim.AdamW(net.parameters(), 0.01, weight_decay=0)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [0, 1, 0.5, 0.1, 0].__getitem__)
        for number, (x, y) in enumerate(DataLoader(TensorDataset(*blobs()), 32), 1):
            loss = F.cross_entropy(out := net(x), y) + 0.1 * F.l1_loss(
                out, 0 * x[:, :4], reduction="sum"
            )
            (loss / 4).backward()
            if number % 4 == 0:
                nn.utils.clip_grad_norm_(net.parameters(), 1e-3)
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
    assert re.fullmatch(
        r"net: 420 .*; loaded 2 of 4 entries at test_summary.py:\d+", *texts("Model")
    )
    assert "not shuffled, 1 epoch; 128 for each update (32 x 4 batches)" in texts("Data")[0]
    assert texts("Loss")[0].startswith("cross_entropy (mean) + 0.1 x l1_loss (sum) at test_summary")
    assert "learning rate 0, up to 0.01, then 0.001; 100% clipped to 0.001" in texts("Updates")[0]
    assert run.summary["lines"] == summary.read(Path("run"))
    assert "128 for each update" in report_page(Path("run"))


def test_many_optimizers_have_one_summary_of_at_most_20_lines(capsys):
    with hookreg.watch(["CHECKPOINT.DIR=run"]):
        models = [nn.Linear(size, 1) for size in range(2, 10)]
        optimizers = [torch.optim.SGD(x.parameters(), 0.1) for x in models]
        for model, optimizer in zip(models, optimizers, strict=True):
            model(torch.randn(4, model.in_features)).square().mean().backward()
            optimizer.step()
    printed = capsys.readouterr().err.partition("What the run did:\n")[2].split("hookreg: ")[0]
    assert len(texts("Updates")) == 8 and 10 < len(printed.splitlines()) <= 20
    assert "more, in summary.json" in printed


def test_it_is_written_within_100_steps_and_after_a_crash_and_describes_one_launch():
    seen, length = [], "OPTIMIZER.max_iterations=120"
    spy = hook(on_step=lambda task: seen.append(Path("run/summary.json").exists()))
    with pytest.raises(Crash):
        train(length, hooks=[spy, crash_at(100)])
    assert True in seen and texts("Updates")[0].startswith("100 by SGD")
    train(length)
    assert re.match(r"\d+ by SGD since iteration \d+", texts("Updates")[0])
    before = Path("run/summary.json").read_text()
    train(length)
    assert Path("run/summary.json").read_text() == before and json.loads(before)["lines"]


@pytest.mark.parametrize("kind", ["loss_wiring", "stall"])
def test_explain_prints_a_kinds_text(kind, command):
    printed = " ".join(command("explain", kind).out.split())
    for text in (KINDS[kind].meaning, KINDS[kind].why, KINDS[kind].example, KINDS[kind].remedy):
        assert " ".join(text.split()) in printed


def test_explain_lists_the_kinds_and_suggests_one(command):
    assert len(command("explain").out.splitlines()) == len(KINDS)
    refusal = command("explain", "loss_wirng")
    assert refusal.status == 2 and "Did you mean loss_wiring?" in refusal.err
