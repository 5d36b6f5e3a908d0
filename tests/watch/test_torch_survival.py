"""After a stop, a PyTorch model is as its last healthy step left it, and trains on."""

import functools
import math

import pytest

from jupyter_gradscope import GradientError, check, watch

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch_loops import BAD_STEP, LOOPS, Loop, assert_same, batches, train  # noqa: E402

guards = pytest.mark.parametrize(
    "guard", [watch, functools.partial(check, stop=True)], ids=["watch", "stop"]
)


def stopped(guard, action):
    with pytest.raises(GradientError) as caught, guard():
        action()
    return caught.value.report


@guards
@pytest.mark.parametrize("style", LOOPS)
def test_a_stopped_run_resumes_like_one_that_never_failed(guard, style):
    loop, reference = style(), style()
    report = stopped(guard, lambda: train(loop, spoiled=True))
    train(reference, steps=slice(BAD_STEP))
    assert report.findings[0].location.source.endswith("# the culprit"), str(report)
    assert report.findings[0].fixes[0].verified
    assert report.resume_step == BAD_STEP
    assert_same(loop.state(), reference.state())
    assert all(weight.grad is None for weight in loop.model.parameters())

    for each in (loop, reference):
        train(each, steps=slice(BAD_STEP + 1, None))
    assert_same(loop.state(), reference.state())
    x, *_ = next(batches())
    assert_same(loop.model.eval()(x), reference.model.eval()(x))


@guards
def test_a_stop_that_is_caught_leaves_the_guard_on(guard):
    loop, reference, stops = Loop(), Loop(), 0
    with guard():
        for _ in range(2):
            for step in range(BAD_STEP + 2):
                try:
                    train(loop, spoiled=True, steps=slice(step, step + 1))
                except GradientError:
                    stops += 1
    for step in 2 * [*range(BAD_STEP), BAD_STEP + 1]:
        train(reference, steps=slice(step, step + 1))
    assert stops == 2
    assert_same(loop.state(), reference.state())


@guards
def test_the_batch_is_kept_under_the_users_names(guard):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    all_tokens, all_labels = torch.randint(9, (4, 6)), torch.randint(3, (4, 6))
    all_labels[2] = -100

    def run():
        for tokens, labels in zip(all_tokens, all_labels, strict=True):
            nn.functional.cross_entropy(model(tokens)[:-1], labels[1:]).backward()
            optimizer.step()

    batch = stopped(guard, run).batch
    assert list(batch) == ["tokens", "labels"]
    assert_same(batch["tokens"], all_tokens[2])
    assert batch["labels"].unique().tolist() == [-100]


@guards
def test_the_batch_holds_what_the_inputs_were_computed_from_but_not_the_data_set(guard):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    prices = torch.rand(12, 3) + 1
    prices[9, 1] = -1

    def run():
        for start in range(0, len(prices), 4):
            price = prices[start : start + 4]
            model(price.log()).square().mean().backward()
            optimizer.step()

    batch = stopped(guard, run).batch
    assert_same(batch["price"], prices[8:])
    assert "prices" not in batch


class Inverting(torch.optim.Optimizer):
    """Goes wrong at its third step, after it has changed its state and some weights."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            left = self.state[weight].setdefault("left", torch.tensor(3.0)).sub_(1)
            weight -= 0.01 * weight.grad / (left if weight.dim() == 1 else 1)


@guards
def test_an_optimizer_that_makes_the_nan_is_undone(guard):
    class Style(Loop):
        make_optimizer = Inverting

    loop, reference = Style(), Style()
    report = stopped(guard, lambda: train(loop))
    train(reference, steps=slice(2))
    assert (report.findings[0].phase, report.resume_step) == ("update", 2)
    assert_same(loop.state(), reference.state())
    assert list(report.batch) == ["x", "y", "keep"]


@guards
@pytest.mark.parametrize("settings", [{"eps": 0.0}, {"lr": 1e39, "eps": 1.0}], ids=["eps", "lr"])
def test_settings_that_turn_unsafe_are_noticed(guard, settings):
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.Adam([weight], 0.1)
    history = []

    def run():
        for step in range(5):
            optimizer.param_groups[0].update(settings if step == 3 else {})
            history.append(weight.tolist())
            optimizer.zero_grad()
            weight[0].square().backward()
            optimizer.step()

    with pytest.raises((GradientError, RuntimeError)), guard():
        run()
    assert weight.tolist() == history[3]


@guards
@pytest.mark.parametrize("with_model", [True, False])
def test_a_hand_written_update_that_makes_the_nan_is_undone(guard, with_model):
    model, history = nn.Linear(2, 1, bias=False), []
    weight = model.weight

    def run():
        for x in torch.tensor([[1.0, 2.0], [2.0, 1.0], [1.0, 0.0], [1.0, 1.0]]):
            history.append(weight.tolist())
            (model(x) if with_model else weight @ x).sum().backward()
            with torch.no_grad():
                weight.sub_(0.1 * weight.grad / weight.grad.abs())
            weight.grad = None

    report = stopped(guard, run)
    assert "grad.abs()" in report.findings[0].location.source
    assert (weight.tolist(), report.resume_step) == (history[2], 2)


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("mask", torch.tensor([0.0, -math.inf]))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x[x > 0].mean().detach()  # a new tensor
        return x


def test_a_watch_finds_and_undoes_a_buffer_that_is_assigned_a_nan():
    model, history = nn.Sequential(Centre(), nn.Linear(2, 1)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def run():
        for sign in (1, 1, -1, 1):
            history.append(model[0].mean.item())
            model(sign * torch.ones(2)).sum().backward()
            optimizer.step()

    report = stopped(watch, run)
    assert report.findings[0].location.source.endswith("# a new tensor"), str(report)
    assert model[0].mean.item() == history[2] != 0


@guards
def test_statistics_that_overflow_under_a_finite_loss_are_undone(guard):
    loop, reference = Loop(), Loop()

    def run():
        train(loop, steps=slice(2))
        x, y, keep = next(batches())
        loop.step(1e25 * x, y, keep)

    report = stopped(guard, run)
    train(reference, steps=slice(2))
    assert "running_var" in str(report)
    assert_same(loop.state(), reference.state())


@guards
def test_a_stop_does_not_undo_what_was_done_between_steps(guard):
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], 0.1)

    def run():
        for factor in (1.0, math.nan):
            (weight * factor).sum().backward()
            optimizer.step()
            weight.data.clamp_(max=0.5)

    stopped(guard, run)
    assert weight.tolist() == [0.5, 0.5]


@guards
def test_inputs_without_a_variable_are_named_as_written(guard):
    model, data = nn.Linear(2, 1), [{"x": torch.full((3, 2), math.nan), "y": torch.ones(3, 1)}]
    report = stopped(guard, lambda: (model(data[0]["x"].float()) - data[0]["y"]).sum().backward())
    assert list(report.batch) == ["data[0]['x']", "data[0]['y']"]
