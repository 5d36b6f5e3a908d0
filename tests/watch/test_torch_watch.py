"""A watch leaves PyTorch's results alone, costs little, and replays a step only in private."""

import gc
import math
import warnings
import weakref

import pytest

from jupyter_gradscope import GradientError, check, watch

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch_loops import (  # noqa: E402
    BAD_STEP,
    LOOPS,
    Accumulating,
    CalledBack,
    Loop,
    assert_same,
    batches,
    loss_of,
    train,
)

from jupyter_gradscope.capture.core.recorder import Recorder  # noqa: E402
from jupyter_gradscope.capture.torch import norms  # noqa: E402


def stopped(action):
    with pytest.raises(GradientError) as caught, watch():
        action()
    return caught.value.report


@pytest.fixture
def always_replayed(monkeypatch):
    """Has every gradient call replayed, and collects them as they reach the trace."""
    calls, add_pass = [], Recorder.add_pass
    monkeypatch.setattr(Recorder, "needs_detail", lambda self, call: True)
    monkeypatch.setattr(Recorder, "add_pass", lambda self, c: calls.append(c) or add_pass(self, c))
    return calls


@pytest.mark.parametrize("style", LOOPS)
def test_a_replay_reproduces_the_step_and_leaves_no_trace(style, always_replayed):
    plain = style()
    train(plain)
    stream = torch.get_rng_state()
    watched = style()
    with watch() as report:
        train(watched)
    assert report.ok, str(report)
    assert_same(watched.state(), plain.state())
    assert_same(torch.get_rng_state(), stream)
    assert {(call.light, call.lost) for call in always_replayed} == {(False, "")}
    replayed = [call.roots[0].high for call in always_replayed]
    always_replayed.clear()
    checked = style()
    with check():
        train(checked)
    assert replayed == [call.roots[0].high for call in always_replayed]


def test_the_users_python_runs_once():
    plain, watched = CalledBack(), CalledBack()
    train(plain, spoiled=True, steps=slice(BAD_STEP + 1))
    stopped(lambda: train(watched, spoiled=True))
    assert watched.calls == plain.calls
    assert len(set(plain.calls)) == 6


def test_the_history_holds_each_calls_own_gradient_and_each_steps_size():
    loop, reference = Accumulating(), Accumulating()
    model = loop.model
    with watch() as report:
        train(loop, steps=slice(1))
    weight, before = reference.model[4].weight, reference.model[4].weight.detach().clone()
    norms = []
    weight.register_hook(lambda gradient: norms.append(gradient.norm().item()))
    train(reference, steps=slice(1))
    history = report.history
    assert list(history.gradient_norm["model.4.weight"].values) == pytest.approx(norms)
    size = (model[4].weight - before).norm().item()
    assert list(history.update_size["model.4.weight"].values) == pytest.approx([size])


def test_the_step_of_a_large_weight_is_estimated_well():
    model = nn.Linear(256, 256)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.weight.detach().clone()
    with watch() as report:
        model(torch.randn(64, 256) * torch.linspace(0, 1, 256)).square().mean().backward()
        optimizer.step()
    (size,) = report.history.update_size["model.weight"].values
    assert size == pytest.approx((model.weight - before).norm().item(), rel=0.1)


@pytest.mark.parametrize("clip", [False, True])
def test_a_step_costs_about_one_read_back(monkeypatch, clip):
    loop, reads = Loop(), []
    x, y, keep = next(batches())

    def counted(name):
        original = getattr(torch.Tensor, name)

        def read(tensor, *args, **kwargs):
            reads.append(name)
            return original(tensor, *args, **kwargs)

        return read

    def run(steps):
        reads.clear()
        for _ in range(steps):
            loop.optimizer.zero_grad()
            loss_of(loop.model(x), y, keep).backward()
            if clip:
                nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0)
            loop.optimizer.step()
        return len(reads)

    monkeypatch.setenv("JUPYTER_GRADSCOPE_RESTORE_MB", "0")  # its copies are spaced by time
    monkeypatch.setattr(norms, "is_on_host", lambda _: False)  # as on an accelerator
    for name in ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__"):
        monkeypatch.setattr(torch.Tensor, name, counted(name))
    own = run(24)  # Adam reads its counters
    with watch():
        run(2)
        ours = run(24) - own
    assert 24 <= ours <= 27


def test_no_intermediate_is_kept():
    model, seen = nn.Linear(4, 4), []
    with watch():
        out = model(torch.randn(2, 4)) + 1
        seen.append(weakref.ref(out.untyped_storage()))
        loss = (out + 1).sum()
        del out
        assert seen[0]() is None
        loss.backward()


def test_a_long_evaluation_keeps_few_batches(monkeypatch):
    from jupyter_gradscope.capture.torch.tape import ops

    monkeypatch.setattr(ops, "MAX_UNTRACKED_BYTES", 2**20)
    model, given = nn.Linear(1024, 1), []
    with watch(), torch.no_grad():
        for _ in range(100):
            x = torch.from_numpy(torch.ones(32, 1024).numpy())
            given.append(weakref.ref(x))
            model(x)
        assert sum(ref() is not None for ref in given) <= 12


def test_memory_is_flat_in_the_number_of_steps():
    loop, counts = Loop(), []
    x, y, keep = next(batches())
    with watch():
        total = torch.zeros(())
        for _ in range(2):
            for _ in range(60):
                loop.step(x.clone(), y, keep)
                total = total + loop.model(x).detach().sum()
            gc.collect()
            counts.append(sum(type(thing).__name__ == "Entry" for thing in gc.get_objects()))
    assert 0 < counts[1] < counts[0] + 24  # the entries of one step


def test_data_that_is_overwritten_in_the_step_is_replayed_as_it_was():
    weight, x = nn.Parameter(torch.ones(3)), torch.tensor([1.0, 2.0, 3.0])

    def run():
        x[1:].sub_(2)
        loss = (weight * x).sqrt().sum()
        loss.backward()

    assert stopped(run).findings[0].op == "sqrt"
    assert x.tolist() == [1, 0, 1]


def test_a_write_to_data_between_steps_is_not_blamed_on_the_data():
    weight, reused = nn.Parameter(torch.ones(3)), torch.empty(3)

    def run():
        for low in (3.0, 2.0, 1.0, 0.0):
            reused.copy_(torch.tensor([low, 1.0, 2.0]))
            reused.log_()
            (weight * reused).square().sum().backward()
            weight.data -= 0.01 * weight.grad

    finding = stopped(run).findings[0]
    assert (finding.phase, finding.op, finding.step) == ("forward", "log", 3)


def test_a_bad_row_is_followed_back_through_later_writes():
    weight, memory = nn.Parameter(torch.ones(3)), torch.zeros(8, 3)
    optimizer = torch.optim.SGD([weight], 0.01)

    def run():
        for step in range(2, 8):
            memory[step] = torch.full((3,), abs(step - 4.0)).log()
            optimizer.zero_grad()
            (weight * memory[step - 2]).square().sum().backward()
            optimizer.step()

    assert stopped(run).findings[0].op == "log"


def test_a_large_buffer_of_experience_is_not_written_twice():
    weight, memory = nn.Parameter(torch.ones(3)), torch.ones(200_000, 3)

    def run():
        memory[5] -= 1
        (weight * memory[5]).sqrt().sum().backward()

    assert stopped(run).findings[0].op == "sqrt"
    assert memory[5].tolist() == [0, 0, 0]


def test_a_generators_fault_is_found_after_the_critics_step():
    generator, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizers = [torch.optim.Adam(net.parameters()) for net in (critic, generator)]

    def run():
        for x, y, keep in batches(spoiled=True):
            fake = (generator(x).square() * keep[:, None]).sqrt()  # the culprit
            descend(optimizers[0], critic(fake.detach()).mean() - critic(y).mean())
            descend(optimizers[1], -critic(fake).mean())

    def descend(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    report = stopped(run)
    assert report.findings[0].location.source.endswith("# the culprit")
    assert {"x", "keep"} <= set(report.batch)


@pytest.mark.parametrize("leave", [False, True], ids=["continue", "break"])
def test_a_nan_loss_that_is_never_differentiated_stops_the_run(leave):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def run():
        for x, _, keep in batches(spoiled=True):
            loss = (model(x).square().sum(1) * keep / keep).mean()  # the culprit
            if loss.isnan():
                if leave:
                    break
                continue
            loss.backward()
            optimizer.step()

    report = stopped(run)
    assert report.findings[0].location.source.endswith("# the culprit")
    assert any(tensor.tolist() == [1, 1, 0, 1, 1, 1, 1, 1] for tensor in report.batch.values())


def test_an_exception_on_a_nan_is_explained_and_stays_the_users():
    model = nn.Linear(4, 4)
    with pytest.raises(RuntimeError, match="probability"), watch() as report:
        torch.multinomial((-model(torch.ones(4)).abs()).sqrt(), 1)
    assert report.findings[0].op == "sqrt"


def test_a_hook_on_a_weight_that_makes_the_nan_is_not_blamed_on_an_op():
    weight = nn.Parameter(torch.ones(2))
    weight.register_hook(lambda gradient: gradient * math.nan)
    report = stopped(lambda: weight.sqrt().sum().backward())
    assert "could not be recovered" in str(report)
    assert weight.grad is None


def test_a_spike_is_explained_and_the_run_goes_on(capsys):
    weight = nn.Parameter(torch.ones(1))
    with watch() as report:
        for gap in (1, 1, 1, 1, 1, 1e-12, 1, 1):
            (weight - weight.detach() + gap).sqrt().backward()
    assert (report.findings[0].kind, report.findings[0].op) == ("exploding", "sqrt")
    assert "The run goes on" in capsys.readouterr().err


def test_fused_inference_is_unchanged_and_warnings_point_at_the_user():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.randn(2, 5, 8)
    with torch.no_grad():
        expected = layer(x)
        with watch(), warnings.catch_warnings(record=True, action="always") as caught:
            assert_same(layer(x), expected)
            torch.ones(1).std()
    assert caught[0].filename == __file__


def test_nothing_stays_patched():
    def hooks():
        return [
            dict(vars(owner))
            for owner in (nn.Module, torch.autograd, torch.autograd.function.BackwardCFunction)
        ]

    train(Loop(), steps=slice(1))
    before = hooks()
    stopped(lambda: train(Loop(), spoiled=True))
    assert hooks() == before
    assert not torch.overrides.has_torch_function((torch.ones(1),))


class Compiled(Loop):
    """Counts compilations and the runs of what they gave."""

    def __init__(self):
        super().__init__()
        self.compilations = self.runs = 0
        self.forward = torch.compile(self.model, backend=self.backend)

    def backend(self, graph, _):
        def run(*inputs):
            self.runs += 1
            return graph(*inputs)

        self.compilations += 1
        return run


@pytest.mark.slow
def test_compiled_code_stays_compiled():
    torch.compiler.reset()
    loop, reference = Compiled(), Loop()
    train(loop, steps=slice(1))
    report = stopped(lambda: train(loop, spoiled=True, steps=slice(1, None)))
    assert (loop.compilations, loop.runs) == (1, BAD_STEP + 1)
    assert report.findings[0].location.source.endswith("# the culprit")
    train(reference, steps=slice(BAD_STEP))
    assert_same(loop.state(), reference.state())

    def run():
        x, y, keep = next(batches())
        loop.step(x * math.nan, y, keep)

    assert "came out of compiled code" in " ".join(str(stopped(run)).split())
    assert_same(loop.state(), reference.state())


@pytest.mark.slow
def test_a_step_that_is_compiled_whole_survives():
    torch.compiler.reset()
    loop, reference = Loop(), Loop()
    model = loop.model
    loop.step = torch.compile(loop.step, backend="eager")
    report = stopped(lambda: train(loop, spoiled=True))
    train(reference, steps=slice(BAD_STEP))
    assert "compiled code" in " ".join(str(report).split())
    assert report.resume_step == BAD_STEP
    torch.testing.assert_close(model.state_dict(), reference.model.state_dict(), atol=0.05, rtol=0)
    assert model[1].num_batches_tracked == BAD_STEP


def test_a_run_that_rings_around_its_optimum_is_no_divergence():
    torch.manual_seed(0)
    model, x = nn.Linear(6, 1), torch.randn(64, 6)
    goal = model(x).detach() + 2e-4 * torch.randn(64, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with watch() as report:
        for _ in range(40):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), goal).backward()
            optimizer.step()
    assert report.ok, str(report)


def test_a_function_that_is_an_argument_is_not_called_again():
    weight, calls = nn.Parameter(torch.zeros(2, 3)), []

    def distance(one, other):
        calls.append(None)
        return (one - other).square().sum(1).sqrt()

    loss = nn.TripletMarginWithDistanceLoss(distance_function=distance)
    report = stopped(lambda: loss(weight, torch.zeros(2, 3), torch.ones(2, 3) / 4).backward())
    assert len(calls) == 2
    assert "called your function again" in " ".join(str(report).split())
