"""A stop and a restore put back whatever was written, by any call. The oracle is a deep copy."""

import copy
import functools
import math
import warnings

import pytest

from jupyter_gradscope import GradientError, check, watch

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.optim import lr_scheduler, swa_utils  # noqa: E402
from torch_loops import assert_same  # noqa: E402

BAD_STEP = 3
guards = pytest.mark.parametrize(
    "guard", [watch, functools.partial(check, stop=True)], ids=["watch", "stop"]
)


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.register_buffer("centre", torch.zeros(width))

    def forward(self, x):
        return self.body(x)


class Run:
    def __init__(self):
        torch.manual_seed(0)
        self.model, self.extra = self.build(), {}
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)

    def build(self):
        return Net()

    def step(self, x, gate):
        self.before(x)
        loss = (self.forward(x).square().sum() * gate).sqrt()
        self.optimizer.zero_grad()
        loss.backward()
        self.update()

    def before(self, x):
        pass

    def forward(self, x):
        return self.model(x)

    def update(self):
        self.optimizer.step()

    def state(self):
        extra = {
            k: v.state_dict() if isinstance(v, nn.Module) else v for k, v in self.extra.items()
        }
        return copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()["state"], extra])

    def train(self, states, steps=BAD_STEP + 1):
        """The last step has a finite loss and a NaN gradient, so what it writes is finite."""
        for step in range(steps):
            states.append(self.state())
            self.step(torch.randn(6, 4) + step, float(step != BAD_STEP))


class WrittenOutside(Run):
    def forward(self, x):
        out = self.model.body(x)
        self.model.centre.lerp_(out.detach().amax(0), 0.1)
        return out


class AssignedOutside(Run):
    def forward(self, x):
        out = self.model.body(x)
        self.model.centre = 0.9 * self.model.centre + out.detach().amax(0)
        return out


class WrittenFirst(Run):
    def before(self, x):
        self.model.centre.data[:2] += x.mean()


class ThroughAnOldAlias(Run):
    def build(self):
        model = Net()
        self.alias = model.state_dict()["centre"]
        return model

    def before(self, x):
        self.alias += x.mean()


class LargeBuffer(WrittenFirst):
    def build(self):
        return Net(width=200_000)


class Averaged(Run):
    """The average after the last healthy step belongs to that step, and must stay."""

    def __init__(self):
        super().__init__()
        self.extra["ema"] = swa_utils.AveragedModel(self.model, use_buffers=True)

    def update(self):
        super().update()
        self.model.body[0].weight.norm()  # as for a log: it has a gradient, and begins no step
        self.extra["ema"].update_parameters(self.model)


class Teacher(Run):
    def __init__(self):
        super().__init__()
        self.extra["teacher"] = copy.deepcopy(self.model).requires_grad_(False)

    def before(self, x):
        pairs = zip(self.extra["teacher"].parameters(), self.model.parameters(), strict=True)
        for slow, fast in pairs:
            slow.data = 0.5 * slow.data + 0.5 * fast.data


class PlainAverage(Run):
    def __init__(self):
        super().__init__()
        self.extra["average"] = self.model.body[0].weight.detach().clone()

    def update(self):
        super().update()
        self.extra["average"].lerp_(self.model.body[0].weight.detach(), 0.5)


class Counting(Net):
    def forward(self, x):
        self.centre.add_(1)
        return self.body(x)


class Scripted(Run):
    def build(self):
        with warnings.catch_warnings(action="ignore"):
            return torch.jit.script(Counting(width=200_000))


class SteppedInBackward(Run):
    """The last layer's gradient is finite, and is applied before the first layer's turns NaN."""

    def build(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        self.each = {p: torch.optim.Adam([p], 0.01) for p in model.parameters()}
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(self.apply)
        return model

    def apply(self, weight):
        self.each[weight].step()
        self.each[weight].zero_grad()

    def step(self, x, gate):
        self.model[1]((self.model[0](x).square() * gate).sqrt()).sum().backward()

    def state(self):
        states = [optimizer.state_dict()["state"] for optimizer in self.each.values()]
        return copy.deepcopy([self.model.state_dict(), states])


class NestedInTheStep(Run):
    def forward(self, x):
        out = self.model(x)
        with check():
            torch.ones(1) + 1
        return out


RUNS = [
    *(WrittenOutside, AssignedOutside, WrittenFirst, ThroughAnOldAlias, LargeBuffer),
    *(Averaged, Teacher, PlainAverage, Scripted, SteppedInBackward),
]


@guards
@pytest.mark.parametrize("style", [*RUNS, NestedInTheStep])
def test_a_stop_leaves_everything_as_the_step_found_it(guard, style):
    run, states = style(), []
    with pytest.raises(GradientError), guard() as report:
        run.train(states)
    assert report.resume_step == BAD_STEP, str(report)
    assert_same(run.state(), states[BAD_STEP])


@pytest.mark.parametrize("guard", [watch, check])
@pytest.mark.parametrize("style", RUNS)
def test_a_restore_leaves_everything_as_the_check_found_it(guard, style):
    run, states = style(), []
    with guard() as report:
        run.train(states, BAD_STEP)
    assert report.ok, str(report)
    report.restore()
    assert_same(run.state(), states[0])


@guards
def test_a_hand_written_optimizers_momentum_is_put_back(guard):
    weight, momentum, states = nn.Parameter(torch.ones(2, 3)), torch.zeros(2, 3), []
    with pytest.raises(GradientError), guard() as report:
        for divisor in (1.0, 1.0, 0.0, 1.0):
            (slope,) = torch.autograd.grad(weight.square().sum(), weight)
            states.append([weight.detach().clone(), momentum.clone()])
            with torch.no_grad():
                weight -= 0.01 * momentum.mul_(0.9).add_(slope) / divisor
    assert report.resume_step == 2
    assert_same([weight.detach(), momentum], states[2])


@guards
def test_setting_a_model_up_is_no_part_of_its_first_step(guard):
    with pytest.raises(GradientError), guard():
        for gate in (1.0, 0.0):
            model = nn.Linear(2, 2)
            nn.init.constant_(model.weight, 3)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            (model(torch.ones(2)).square().sum() * gate).sqrt().backward()
            optimizer.step()
    assert model.weight.tolist() == [[3, 3], [3, 3]]


@guards
def test_a_checkpoint_that_was_loaded_after_a_trial_call_stays(guard):
    model, trained = Net(), Net()
    trained(torch.randn(6, 4))
    with pytest.raises(GradientError), guard():
        model(torch.randn(6, 4))
        model.load_state_dict(trained.state_dict())
        (0 * model(torch.randn(6, 4)).sum()).sqrt().backward()
    assert_same(model.state_dict(), trained.state_dict())


@guards
def test_what_could_not_be_put_back_is_named(guard, monkeypatch):
    monkeypatch.setattr("jupyter_gradscope.capture.torch.rollback.undo_log._HOST_LIMIT", 0)
    monkeypatch.setattr("jupyter_gradscope.capture.torch.rollback.undo_log._ALWAYS_COPIED", 2**19)
    model = Counting(width=200_000)
    with (
        pytest.raises(GradientError, match=r"model\.centre could not be put back") as caught,
        guard(),
    ):
        model(torch.full((2, 4), math.nan)).sum().backward()
    assert caught.value.report.resume_step is None


def test_a_restore_says_that_it_left_frozen_weights_out(monkeypatch, capsys):
    monkeypatch.setenv("JUPYTER_GRADSCOPE_RESTORE_MB", "0.1")
    model = nn.Sequential(nn.Linear(200, 200).requires_grad_(False), nn.Linear(200, 1))
    with check() as report:
        model(torch.ones(200)).backward()
    report.restore()
    assert "were not put back" in capsys.readouterr().out


class Halving(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.optimizer, self.rate = optimizer, 0.1

    def step(self):
        self.rate /= 2
        self.optimizer.param_groups[0]["lr"] = self.rate


@pytest.mark.parametrize(
    "make",
    [
        Halving,
        lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
        lambda o: lr_scheduler.ChainedScheduler(
            [lr_scheduler.StepLR(o, 3), lr_scheduler.LinearLR(o)]
        ),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o, 0.01), lr_scheduler.CosineAnnealingLR(o, 9)], [2]
        ),
    ],
)
def test_a_restore_rewinds_a_scheduler_that_overrides_step(make):
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], 0.1)
    scheduler = make(optimizer)

    def rates():
        for _ in range(5):
            optimizer.zero_grad()
            weight.square().backward()
            optimizer.step()
            scheduler.step()
            yield optimizer.param_groups[0]["lr"]

    with check() as report:
        first = list(rates())
    report.restore()
    assert list(rates()) == first


def test_a_layer_that_fills_a_view_of_its_weight_may_be_built_under_a_stop():
    with pytest.raises(GradientError) as caught, check(stop=True):
        table = nn.Embedding(5, 3, padding_idx=0)
        (table(torch.tensor([1, 2])) * 0).sqrt().sum().backward()
    assert caught.value.report.findings[0].op == "sqrt"
