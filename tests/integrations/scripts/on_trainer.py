from common import data, net, show
from torch import nn
from torch.nn import functional as F
from transformers import PrinterCallback, Trainer, TrainingArguments


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net()

    def forward(self, x, labels):
        logits = self.net(x)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


samples, model = [{"x": x, "labels": y} for x, y in data()], Classifier()
args = TrainingArguments(
    "out", per_device_train_batch_size=4, gradient_accumulation_steps=2, disable_tqdm=True
)
trainer = Trainer(model, args, train_dataset=samples)
trainer.remove_callback(PrinterCallback)
trainer.train()
show(model)
