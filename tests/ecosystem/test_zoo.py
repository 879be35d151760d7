"""Healthy real models draw no warning, from a run or from `check`, and planted faults are named."""

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from faults import incidents
from peft import LoraConfig, get_peft_model
from support import ROOT, composed
from timm.data import Mixup
from torch import nn
from torch.utils.data import StackDataset, TensorDataset

import hookreg

STEPS = 200
WORDS = 32


def text(count, length=12):
    """Each token is mostly the one before plus one."""
    jumps = torch.randint(WORDS, (count, length))
    is_regular = (torch.rand(count, length) < 0.7) & (torch.arange(length) > 0)
    return torch.where(is_regular, 1, jumps).cumsum(1) % WORDS


def pictures(count):
    patterns = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    labels = torch.randint(4, (count,))
    return TensorDataset(patterns[labels] + 0.5 * torch.randn(count, 3, 8, 8), labels)


def points(count):
    images, labels = pictures(count).tensors
    return TensorDataset(images.flatten(1)[:, :24].clone(), labels)


def next_tokens(count):
    tokens = text(count)
    return StackDataset(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens)


class OwnLoss(hookreg.Task):
    def forward(self, batch):
        return self.model(**batch)

    def compute_loss(self, output, batch):
        return output.loss


def gpt2():
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": WORDS}
    config = hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    return {"model": hf.GPT2LMHeadModel(config), "data": next_tokens, "task_class": OwnLoss}


def gpt2_with_lora():
    parts = gpt2()
    nn.init.normal_(parts["model"].lm_head.weight, std=0.2)  # as large as a pretrained one
    config = LoraConfig(target_modules=["c_attn", "c_fc", "c_proj"], fan_in_fan_out=True)
    return parts | {"model": get_peft_model(parts["model"], config)}


_SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": WORDS}


def bert():
    def data(count):
        tokens, mask = text(count), torch.arange(12) < torch.randint(8, 13, (count, 1))
        labels = tokens[:, 0] % 2
        return StackDataset(input_ids=tokens * mask, attention_mask=mask.long(), labels=labels)

    model = hf.BertForSequenceClassification(hf.BertConfig(**_SMALL, num_attention_heads=2))
    return {"model": model, "data": data, "task_class": OwnLoss}


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(**sizes, vocab_size=WORDS, decoder_start_token_id=0, use_cache=False)
    model = hf.T5ForConditionalGeneration(config)
    return {"model": model, "data": next_tokens, "task_class": OwnLoss}  # it learns to copy


def experts():
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = hf.MixtralConfig(**_SMALL, **heads, output_router_logits=True, use_cache=False)
    return {"model": hf.MixtralForCausalLM(config), "data": next_tokens, "task_class": OwnLoss}


class Mixing(hookreg.Task):
    mixup = Mixup(0.8, 1.0, num_classes=4)

    def prepare(self, batch):
        return self.mixup(*batch.sample) if self.train else batch.sample


def resnet():
    model = timm.create_model("test_resnet", num_classes=4, channels=(8, 8, 16, 16))
    return {"model": model, "data": pictures, "loss": F.cross_entropy, "task_class": Mixing}


def vit():
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 24, "depth": 1, "drop_rate": 0.1}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=4, **sizes)
    return {"model": model, "data": pictures, "loss": F.cross_entropy, "task_class": Mixing}


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 48), nn.SiLU(), nn.Linear(48, outputs))


class Parts(nn.ModuleDict):
    def __init__(self, run, **layers):
        super().__init__(layers)
        self.run = run

    def forward(self, x):
        return self.run(self, x)


def vae():
    def run(net, x):
        mean, log_variance = net["encoder"](x).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return x, net["decoder"](code), mean, log_variance

    def loss(output, _):
        x, rebuilt, mean, log_variance = output
        kl = (mean**2 + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        return {"loss": (rebuilt - x).square().sum(1).mean() + kl, "kl": kl}

    model = Parts(run, encoder=mlp(24, 8), decoder=mlp(4, 24))
    return {"model": model, "data": points, "loss": loss}


def diffusion():
    def run(net, x):
        level, noise = torch.rand(len(x), 1), torch.randn_like(x)
        noisy = (1 - level).sqrt() * x + level.sqrt() * noise
        return net["denoiser"](torch.cat([noisy, level], 1)), noise

    model = Parts(run, denoiser=mlp(25, 24))
    return {"model": model, "data": points, "loss": lambda output, _: F.mse_loss(*output)}


def contrastive():
    def run(net, x):
        left, right = F.normalize(net["left"](x[:, :12])), F.normalize(net["right"](x[:, 12:]))
        return {"logits": 10 * left @ right.T, "left": left, "right": right}

    def loss(output, _):
        return F.cross_entropy(output["logits"], torch.arange(len(output["logits"])))

    return {"model": Parts(run, left=mlp(12, 8), right=mlp(12, 8)), "data": points, "loss": loss}


def build(parts, steps=STEPS):
    data = parts.pop("data")
    overrides = "OPTIMIZER=adamw", "OPTIMIZER.lr=3e-3", "DATA.TRAIN.BATCHSIZE_PER_REPLICA=16"
    cfg = composed(*overrides, f"OPTIMIZER.max_iterations={steps}", "CHECKPOINT.DIR=run")
    return hookreg.build_task(cfg, train_data=data(1024), test_data=data(96), meters={}, **parts)


@pytest.fixture(autouse=True)
def seeded():
    hf.set_seed(0)


@pytest.mark.parametrize(
    "make", [gpt2, gpt2_with_lora, bert, t5, experts, resnet, vit, vae, diffusion, contrastive]
)
def test_a_healthy_model_draws_no_warning(make, capsys):
    task = build(make())
    assert hookreg.check(task) == []
    assert "it raised" not in capsys.readouterr().out
    hookreg.run(task)
    assert incidents() == []


def test_a_gan_under_attach_draws_no_warning():
    nets = generator, critic = mlp(4, 24), mlp(24, 1)
    for_generator, for_critic = (torch.optim.Adam(x.parameters(), 1e-3, (0.5, 0.99)) for x in nets)
    with (
        hookreg.attach(generator, for_generator, ["CHECKPOINT.DIR=generator"]) as generating,
        hookreg.attach(critic, for_critic, ["CHECKPOINT.DIR=critic"]) as judging,
    ):
        for real in points(32 * STEPS).tensors[0].split(32):
            fake = generator(torch.randn(32, 4))
            judging.step((F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean())
            generating.step(F.softplus(-critic(fake)).mean())
    assert incidents("generator") == incidents("critic") == []


RECIPES = [f"experiment={path.stem}" for path in sorted(ROOT.glob("conf/experiment/*.yaml"))]


@pytest.mark.parametrize("recipe", ["MODEL=mlp", *RECIPES])
def test_a_shipped_recipe_draws_no_warning(recipe, command):
    houses = f"DATA.ROOT={ROOT}/examples/tables/houses.csv", "DATA.TRAIN.DATASET.ignore=[id]"
    data = {
        "experiment=gpt": [f"DATA.ROOT={ROOT / 'docs/guards.md'}"],
        "experiment=regression": [*houses, "DATA.TRAIN.DATASET.target=price"],
        "experiment=multilabel": [*houses, "DATA.TRAIN.DATASET.target=[garden,lift]"],
    }.get(recipe, ["DATA=digits"])
    overrides = recipe, *data, "DATA.TRAIN.BATCHSIZE_PER_REPLICA=32", "CHECKPOINT.DIR=run"
    outcome = command("check", *overrides)
    assert outcome.status == 0, outcome
    outcome = command("train", *overrides, "OPTIMIZER.max_iterations=50")
    assert outcome.status == 0 and incidents() == [], outcome


def test_labels_that_are_shifted_for_gpt2_are_named():
    def shifted(count):
        tokens = text(count)
        return StackDataset(input_ids=tokens[:, :-1], labels=tokens[:, 1:])

    [incident] = hookreg.check(build(gpt2() | {"data": shifted}))
    assert incident.kind == "label_shift" and incident.details["offset"] == 2


def test_bert_as_a_language_model_is_named_by_its_attention():
    model = hf.BertLMHeadModel(hf.BertConfig(**_SMALL, num_attention_heads=2, use_cache=False))
    [incident] = hookreg.check(build(gpt2() | {"model": model}))
    assert incident.kind == "future_leak" and incident.module.endswith("layer.0.attention.self")


def test_a_resnets_test_images_that_are_not_normalised_are_named():
    task = build(resnet(), steps=10)
    task.test_data.tensors[0].mul_(0.22).add_(0.45)
    hookreg.run(task)
    assert [incident["kind"] for incident in incidents()] == ["input_scale"]
