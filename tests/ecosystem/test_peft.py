"""PEFT around a model that from_pretrained has left in eval mode."""

from pathlib import Path

import peft
import pytest
import torch
from support import train
from torch import nn
from torch.utils.data import TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel

import hookreg

LORA = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
PROMPT = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")


class LanguageTask(hookreg.Task):
    def forward(self, batch):
        return self.model(input_ids=batch[0], labels=batch[0]).loss

    def compute_loss(self, output, batch):
        return output


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **inputs):
        return self.inner(**inputs)


@pytest.fixture
def pretrained():
    config = GPT2Config(vocab_size=16, n_positions=16, n_embd=8, n_layer=2, n_head=2)
    GPT2LMHeadModel(config).save_pretrained("tiny")
    return GPT2LMHeadModel.from_pretrained("tiny")


def fit(model):
    data = TensorDataset(torch.arange(32).reshape(4, 8) % 16)
    train(
        "OPTIMIZER.num_epochs=1", model=model, train_data=data, task_class=LanguageTask, meters={}
    )
    return Path("run/log.txt").read_text()


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("config", [LORA, PROMPT], ids=["lora", "prompt"])
def test_dropout_and_gradient_checkpointing_are_active(pretrained, config, held):
    pretrained.activation_checkpointing_enable()
    model, modes = peft.get_peft_model(pretrained, config), []
    dropout = pretrained.transformer.h[0].attn.resid_dropout
    dropout.register_forward_pre_hook(lambda layer, _: modes.append(layer.training))
    log = fit(Holder(model) if held else model)
    assert modes == [True, True]  # the second is in the backward pass
    assert "from_pretrained left" in log and "stay so" not in log


def test_an_eval_mode_that_the_user_has_set_stays(pretrained):
    model = peft.get_peft_model(pretrained, LORA)
    assert "stay so: model.inner." in fit(Holder(model.eval())) and not pretrained.training


def test_so_does_that_of_one_part(pretrained):
    model = peft.get_peft_model(pretrained, LORA).train()
    pretrained.transformer.eval()
    assert "from_pretrained" not in fit(model) and not pretrained.transformer.training


def test_and_that_of_a_model_with_no_adapter(pretrained):
    pretrained.transformer.h[1].train().attn.c_attn.eval()
    assert "from_pretrained" not in fit(Holder(pretrained)) and not pretrained.training
