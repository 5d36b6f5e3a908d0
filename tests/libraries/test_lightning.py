"""PyTorch Lightning, with automatic and with manual optimisation."""

import pytest

pytest.importorskip("lightning")

PRELUDE = """
import lightning
import torch
import torch.nn.functional as F
from torch import nn

class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8, False), nn.Tanh(), nn.Linear(8, 1, False))

    def training_step(self, batch, index):
        x, y = batch
        prediction = self.net(x)
        loss = torch.sqrt(((prediction - y) ** 2).sum(-1)).mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("error", F.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.maker, self.judge = nn.Linear(2, 4), nn.Linear(4, 1)

    def training_step(self, batch, index):
        fake = self.maker(torch.randn(4, 2))
        for optimizer, loss_of in zip(self.optimizers(), (self.fooling, self.judging)):
            self.toggle_optimizer(optimizer)
            self.manual_backward(loss_of(fake, batch[0]))
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def fooling(self, fake, real):
        return F.softplus(-self.judge(fake)).mean()

    def judging(self, fake, real):
        on_real = self.judge(real)
        return (F.softplus(-on_real) + F.softplus(self.judge(fake.detach()))).mean()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.maker, self.judge)]

def batches(row=None, value=None):
    '''Six of four rows each.'''
    x = torch.randn(24, 4, generator=torch.Generator().manual_seed(1))
    if row is not None:
        x[row] = value
    return torch.utils.data.DataLoader(list(zip(x, x.sum(1, keepdim=True))), batch_size=4)

def fit(*data, **settings):
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet, **settings).fit(model, *data)
"""
FIT = "fit(data, batches(), accumulate_grad_batches=2, gradient_clip_val=1.0)"


@pytest.fixture(autouse=True)
def _prelude(notebook):
    notebook.run(PRELUDE)


def test_automatic_optimisation_after_sanity_validation(stack):
    report = stack.healthy("model, data = Regressor(), batches()", FIT, steps=3)
    assert report.tensors["prediction"].module == "model.net.2"
    assert report.tensors["model.net.0.weight"].module == "model.net.0"


def test_bfloat16_and_nan_that_only_validation_sees(stack):
    setup = "model, data, spoiled = Regressor(), batches(), batches(1, torch.nan)"
    stack.healthy(setup, "fit(data, spoiled, precision='bf16-mixed')", steps=6)


def test_a_fault_in_the_training_step(stack):
    stack.nonfinite("model, data = Regressor(), batches(13, 0.0)", FIT, "torch.sqrt(", step=1)
    stack.mend(FIT)


def test_manual_optimisation_counts_each_optimizers_step(stack):
    stack.healthy("model, data = Gan(), batches()", "fit(data)", steps=12)
    setup = "model, data = Gan(), batches(9, torch.nan)"
    finding = stack.nonfinite(setup, "fit(data)", "self.judge(real)", step=5)
    assert (
        finding.phase == "data"
        and "part of a batch (shape (4, 4)): in row 1" in finding.explanation
    )
