"""Which layers train, of those that arrive in eval mode."""

from pathlib import Path

from support import assert_identical, make_net, train
from torch import nn


class Pretrained(nn.Sequential):
    @classmethod
    def from_pretrained(cls):
        return cls(*make_net()).eval()


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.update = nn.Sequential(nn.Linear(4, 1), nn.Linear(1, 8))

    def forward(self, x):
        return self.base(x) + self.update(x)


def adapted():
    model = Pretrained.from_pretrained()
    model[0] = LowRank(model[0])
    return model


def log():
    return Path("run/log.txt").read_text()


def test_a_pretrained_model_that_was_adapted_trains():
    model = nn.Sequential(adapted())
    train(model=model)
    assert all(module.training for module in model.modules())
    assert "from_pretrained left model.0 in eval mode" in log() and "stay so" not in log()


def test_one_that_was_not_adapted_stays_in_eval_mode_with_a_notice():
    model = nn.Sequential(Pretrained.from_pretrained())
    train(model=model)
    assert not any(module.training for module in model[0].modules())
    assert "in eval mode, and stay so: model.0." in log()


def test_a_frozen_one_stays_in_eval_mode_with_no_notice():
    model = nn.Sequential(adapted().requires_grad_(False), nn.Linear(3, 3))
    train(model=model)
    assert not model[0].training and "eval mode" not in log()


def test_a_backbone_of_which_the_user_trains_one_part_is_left_so():
    backbone = Pretrained.from_pretrained()
    backbone[4].train()
    train(model=nn.Sequential(backbone))
    assert [layer.training for layer in backbone] == [False] * 4 + [True]
    assert backbone[1].num_batches_tracked == 0 and "stay so: model.0.0, model.0.1." in log()


def test_a_model_that_is_itself_in_eval_mode_trains_whole():
    assert_identical(train(model=make_net().eval()).model, train(folder="other").model)
