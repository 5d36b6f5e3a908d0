"""Training loops in PyTorch's many styles, each of which a batch can spoil."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = 6
BAD_STEP = 3


def batches(device="cpu", spoiled=False):
    """In the spoiled batch a row has no weight, so that the root in `loss_of` gets 0."""
    generator = torch.Generator().manual_seed(1)
    for step in range(STEPS):
        x, y = torch.randn(2, 8, 4, generator=generator).to(device)
        keep = torch.ones(8, dtype=torch.long, device=device)
        keep[2] = not (spoiled and step == BAD_STEP)
        yield x, y, keep


def loss_of(out, y, keep):
    squares = (out.float() - y).square().sum(1) * keep
    return squares.sqrt().mean()  # the culprit


class Loop:
    """Dropout, batch norm and an op in place, trained by Adam."""

    def __init__(self, device="cpu"):
        torch.manual_seed(0)
        self.device = device
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.25)
        self.model = nn.Sequential(*layers, nn.Linear(8, 4)).to(device)
        self.optimizer = self.make_optimizer(self.model.parameters())

    def make_optimizer(self, parameters):
        return torch.optim.Adam(parameters, 0.01)

    def forward(self, x):
        return self.model(x)

    def step(self, x, y, keep):
        self.optimizer.zero_grad()
        loss_of(self.forward(x), y, keep).backward()
        self.optimizer.step()

    def state(self):
        """Everything that a stop must leave as it was."""
        optimizer = self.optimizer.state_dict()["state"] if self.optimizer else {}
        return copy.deepcopy([self.model.state_dict(), optimizer])


class Accumulating(Loop):
    def step(self, x, y, keep):
        for part in (slice(4, 8), slice(0, 4)):
            (loss_of(self.model(x[part]), y[part], keep[part]) / 2).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.optimizer.zero_grad()


class Scaled(Loop):
    def __init__(self, device="cpu"):
        super().__init__(device)
        self.scaler = torch.amp.GradScaler(device, init_scale=2.0**17)

    def step(self, x, y, keep):
        self.optimizer.zero_grad()
        with torch.autocast(self.device, torch.float16):
            loss = loss_of(self.model(x), y, keep)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_value_(self.model.parameters(), 0.5)
        self.scaler.step(self.optimizer)
        self.scaler.update()


class ByHand(Loop):
    def make_optimizer(self, parameters):
        return None

    def step(self, x, y, keep):
        loss_of(self.model(x), y, keep).backward()
        for weight in self.model.parameters():
            weight.data -= 0.01 * weight.grad
            weight.grad.zero_()


class Closure(Loop):
    def step(self, x, y, keep):
        def closure():
            self.optimizer.zero_grad()
            loss = loss_of(self.model(x), y, keep)
            loss.backward()
            return loss

        self.optimizer.step(closure)


class Lbfgs(Closure):
    def make_optimizer(self, parameters):
        return torch.optim.LBFGS(parameters, 0.1, max_iter=3)


class Penalised(Loop):
    def step(self, x, y, keep):
        self.optimizer.zero_grad()
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.model(x).tanh().sum(), x, create_graph=True)
        loss_of(slope, y, keep).backward()
        self.optimizer.step()


class Checkpointed(Loop):
    reentrant = False

    def forward(self, x):
        return checkpoint(self.model[1:], self.model[0](x), use_reentrant=self.reentrant)


class Reentrant(Checkpointed):
    reentrant = True


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, calls):
        calls.append("forward")
        ctx.calls, ctx.noise = calls, 1 + torch.rand_like(x)
        return x * ctx.noise

    @staticmethod
    def backward(ctx, gradient):
        ctx.calls.append("backward")
        return gradient * ctx.noise, None


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class CalledBack(Loop):
    """Notes each time that PyTorch calls its Python."""

    def __init__(self, device="cpu"):
        super().__init__(device)
        self.calls = []
        self.model[0].register_forward_hook(lambda *_: self.calls.append("module hook"))
        self.model[4].register_full_backward_hook(lambda *_: self.calls.append("backward hook"))
        self.model[0].weight.register_hook(lambda _: self.calls.append("weight hook"))

    def forward(self, x):
        out = Reversal.apply(Noisy.apply(self.model(x), self.calls))
        out.register_hook(lambda gradient: self.calls.append("hook") or -0.5 * gradient)
        return out


class OwnGenerator(Loop):
    def __init__(self, device="cpu"):
        super().__init__(device)
        self.generator = torch.Generator(device)

    def forward(self, x):
        self.generator.manual_seed(int(1000 * abs(x[0, 0])))
        return self.model(x + 3 * torch.randn(x.shape, generator=self.generator, device=x.device))


LOOPS = [
    *(Loop, Accumulating, Scaled, ByHand, Closure, Lbfgs, Penalised),
    *(Checkpointed, Reentrant, CalledBack, OwnGenerator),
]


def train(loop, spoiled=False, steps=slice(None)):
    """Each step has a seed of its own, so that a run can be taken up anywhere."""
    for step, (x, y, keep) in list(enumerate(batches(loop.device, spoiled)))[steps]:
        torch.manual_seed(step)
        loop.step(x, y, keep)


def assert_same(got, expected):
    torch.testing.assert_close(without_none(got), without_none(expected), rtol=0, atol=0)


def without_none(state):
    if isinstance(state, dict):
        return {key: without_none(value) for key, value in state.items() if value is not None}
    if isinstance(state, list):
        return [without_none(item) for item in state if item is not None]
    return state
