"""Training, resuming, testing, predicting and exporting from a CSV file."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from faults import incidents
from killing import assert_resumes_exactly
from ranks import on_ranks
from support import ROOT, SHORT, assert_identical, composed, lines, write

import hookreg
from hookreg.components.networks import mlp

SET = "DATA.TRAIN.DATASET"
HOUSES = "DATA.ROOT=houses.csv", f"{SET}.ignore=[id]"
PRICE = "experiment=regression", *HOUSES, f"{SET}.target=price"
LABELS = "experiment=multilabel", *HOUSES, f"{SET}.target=[garden,garage,lift]"


@pytest.fixture(autouse=True)
def houses(tmp_path):
    shutil.copytree(ROOT / "examples/tables", tmp_path, dirs_exist_ok=True)


def read(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def column(rows, name):
    return np.array([float(row[name]) for row in rows])


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    write(path, text.replace(old, new, 1))


def build(*overrides):
    return hookreg.build_task(composed(*overrides))


def test_prices_are_learnt_measured_and_predicted_in_their_own_units(command):
    assert command("train", *PRICE, "CHECKPOINT.DIR=run").status == 0 and incidents() == []
    assert command("test", "run").status == command("predict", "run").status == 0
    tested, predicted = lines("run/metrics.jsonl")[-1], read("run/predictions.csv")
    by_id = {row["id"]: row for row in read("houses.csv")}
    truth = column([by_id[row["id"]] for row in predicted], "price")
    errors = column(predicted, "price") - truth
    assert len(errors) == 40 and tested["r2"] > 0.95
    expected = abs(errors).mean(), (errors**2).mean() ** 0.5, 1 - (errors**2).mean() / truth.var()
    assert [tested[x] for x in ("mae", "rmse", "r2")] == pytest.approx(expected, rel=1e-5)

    # A file of one row, with no target and its columns in another order, needs no training file.
    Path("houses.csv").unlink()
    house = by_id[predicted[0]["id"]] | {"id": "=1+1"}
    names = sorted(house.keys() - {"price"})
    write("new.csv", "\n".join([";".join(names), ";".join(map(house.get, names))]))
    assert command("predict", "run", "DATA.ROOT=new.csv", "--out", "new").status == 0
    [row], price = read("new/predictions.csv"), pytest.approx(float(predicted[0]["price"]))
    assert (row["line"], row["id"], float(row["price"])) == ("2", "'=1+1", price)
    assert torch.load("new/predictions.pt")["outputs"].item() == price
    assert "has no column price" in command("test", "run", "DATA.ROOT=new.csv").err

    assert command("export", "run", "--out", "model.pt").status == 0
    columns, inputs = json.loads(Path("model.columns.json").read_text()), []
    for x in columns["features"]:
        cell = house[x["name"]]
        if x["categories"]:
            inputs += [cell == name for name in x["categories"]]
        else:
            inputs += [(float(cell) - x["mean"]) / x["std"], *[0] * x["marks_empty"]]
    model, [target] = mlp([len(inputs)], 1).eval(), columns["targets"]
    model.load_state_dict(torch.load("model.pt"))
    assert model(torch.tensor([inputs])).item() * target["std"] + target["mean"] == price


def test_labels_are_learnt_and_predicted_as_probabilities(command):
    assert command("train", *LABELS, "OPTIMIZER.num_epochs=8", SHORT[1]).status == 0
    assert incidents() == []
    assert command("predict", "run", "DATA.ROOT=houses.csv").status == 0
    assert "the training rows" in "".join(command("test", "run", "DATA.ROOT=houses.csv")[1:])
    scores = []
    for name in ("garden", "garage", "lift"):
        said = column(read("run/predictions.csv"), name) > 0.5
        truth = np.array([row[name] == "yes" for row in read("houses.csv")])
        scores.append(2 * (said & truth).sum() / (said.sum() + truth.sum()))
    tested = lines("run/metrics.jsonl")[-1]
    assert tested["f1"] == pytest.approx(np.mean(scores)) and tested["auroc"] > 0.9


def test_a_column_of_names_is_classified(command):
    assert command("train", "DATA=csv", *HOUSES, f"{SET}.target=district", *SHORT).status == 0
    assert command("predict", "run", "DATA.ROOT=for_sale.csv").status == 2
    write("new.csv", "area,rooms,built,garden,garage,lift,price\n50,2,,no,no,maybe,250000")
    assert (
        "no training row has the lift 'maybe'" in command("predict", "run", "DATA.ROOT=new.csv").err
    )
    [row] = read("run/predictions.csv")
    assert row["class"] in ("centre", "harbour", "suburb") and float(row["probability"]) > 1 / 3


@pytest.mark.parametrize("experiment", [PRICE, LABELS], ids=["regression", "multilabel"])
def test_a_killed_run_resumes_exactly(experiment):
    assert_resumes_exactly(*experiment, "OPTIMIZER.num_epochs=2", kill_at=8, save_every=7)


@pytest.mark.parametrize(
    ("experiment", "names"),
    [
        (PRICE, "mae rmse r2"),
        ((*PRICE[:-1], f"{SET}.target=[price,area]"), "mae rmse r2"),
        (LABELS, "f1 auroc"),
        ((*LABELS[:-1], f"{SET}.target=lift"), "f1 auroc"),
    ],
    ids=["one number", "two numbers", "three labels", "one label"],
)
def test_two_ranks_measure_what_one_does(experiment, names):
    def results(folder, size):
        # One batch holds all the validation rows, so the second rank has none.
        sizes = f"DATA.TRAIN.BATCHSIZE_PER_REPLICA={size}", "DATA.TEST.BATCHSIZE_PER_REPLICA=64"
        more = "MODEL.NET.dropout=0", "OPTIMIZER.num_epochs=1", f"CHECKPOINT.DIR={folder}"
        hookreg.run(build(*experiment, *sizes, *more))

    results("one", 32)
    on_ranks(2, lambda rank: results("two", 16))
    one, two = lines("one/metrics.jsonl"), lines("two/metrics.jsonl")
    for name in names.split():
        expected = [line[name] for line in one if name in line]
        assert expected and [x[name] for x in two if name in x] == pytest.approx(expected, 1e-4)


def test_the_held_out_rows_follow_no_seed_and_set_no_scale():
    first = build(*PRICE, "SEED_VALUE=1")
    held = dict(first.val_data.keys)["id"]
    assert len(held) == 40 and not set(held) & set(dict(first.train_data.keys)["id"])
    house = next(row for row in read("houses.csv") if row["id"] == held[0])
    edit("houses.csv", ",".join(house.values()), f"{held[0]},moon,9e9,1,1990,no,no,no,9e9")
    write("houses.csv", Path("houses.csv").read_text().replace(",", "\t"))
    second = build(*PRICE, "SEED_VALUE=2")
    assert dict(second.val_data.keys)["id"] == held
    assert_identical(second.train_data.tensors, first.train_data.tensors)


def test_other_files_are_read_with_the_training_files_columns():
    write("some.csv", "\n".join(Path("houses.csv").read_text().splitlines()[:3]))
    files = [f"+DATA.{role}.DATASET={{name:csv,root:some.csv}}" for role in ("VAL", "TEST")]
    task = hookreg.build_task(hookreg.compose([*PRICE, "DATA.VAL.FRACTION=null", *files]))
    for data in (task.val_data, task.test_data):
        assert_identical(data.tensors, task.train_data[:2])
    with pytest.raises(hookreg.ConfigError, match="is the training file"):
        build(*PRICE, "+DATA.TEST.DATASET.name=csv")


def test_a_resume_notices_one_changed_cell_and_keeps_the_runs_scales(command):
    command("train", *PRICE, *SHORT)
    before = torch.load("run/checkpoints/step_000000003.pt")["data"]["train"]["columns"]
    edit("houses.csv", "\nH1,", "\nH1,new ")
    status, out, err = command("resume", "run", "OPTIMIZER.max_iterations=4")
    assert status == 0 and "training data has other samples" in out + err
    assert torch.load("run/checkpoints/step_000000004.pt")["data"]["train"]["columns"] == before
    status, _, err = command("resume", "run", f"{SET}.ignore=[id,area]")
    assert status == 2 and "cannot change" in err


@pytest.mark.parametrize(("scale", "shift"), [(1e-10, 0), (1e-5, 1e6)])
def test_metrics_hold_for_a_tiny_target_and_for_one_that_varies_little(scale, shift):
    def last(folder):
        return hookreg.run(build(*PRICE, SHORT[0], f"CHECKPOINT.DIR={folder}"))

    plain, (header, *rows) = last("plain"), Path("houses.csv").read_text().splitlines()
    rows = [f"{a},{int(b) * scale + shift}" for a, b in (row.rsplit(",", 1) for row in rows)]
    write("houses.csv", "\n".join([header, *rows]))
    found = last("scaled")
    assert (found["r2"], found["mae"] / scale) == pytest.approx((plain["r2"], plain["mae"]), 1e-4)
