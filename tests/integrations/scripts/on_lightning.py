import lightning
import torch
from common import data, net, show
from torch.nn import functional as F
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net()

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


samples, module = data(), Module()
quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
trainer = lightning.Trainer(max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=0.5, **quiet)
trainer.fit(module, DataLoader(samples, 4), DataLoader(torch.utils.data.Subset(samples, [0, 1]), 2))
show(module)
