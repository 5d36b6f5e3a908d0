"""What a watch does in any framework: its history, its alarms and its snapshot."""

import itertools
import math
import re
from types import SimpleNamespace

import pytest
from IPython.core.error import UsageError

from jupyter_gradscope import GradientError, watch
from jupyter_gradscope.restore import Keeper, schedule
from jupyter_gradscope.trace import Column, Moment, parameter_history

torch = pytest.importorskip("torch")


class Regression:
    def __init__(self):
        torch.manual_seed(0)
        self.x = torch.randn(64, 4)
        self.y = self.x.sum(1, keepdim=True) + torch.randn(64, 1)
        self.model = torch.nn.Linear(4, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.002, momentum=0.5)
        #: The weights before each step.
        self.past = []

    def train(self, steps, lr=None):
        if lr:
            self.optimizer.param_groups[0]["lr"] = lr
        for _ in range(steps):
            self.past.append(self.model.weight.detach().clone())
            self.optimizer.zero_grad()
            loss = ((self.model(self.x) - self.y) ** 2).mean()
            loss.backward()
            self.optimizer.step()
        return loss.item()


def kept_step(finding):
    """The step that the snapshot is from, which must be shortly before the rate was raised."""
    step = int(re.search(r"goes back to step (\d+)", finding.explanation)[1])
    assert 75 <= step <= 100
    return step


@pytest.fixture
def eager_copies(monkeypatch):
    """The snapshot is renewed as often as it may be, however slow the machine."""
    monkeypatch.setattr(schedule, "TIME_SHARE", math.inf)


def test_the_history_holds_each_steps_numbers():
    run = Regression()
    with watch() as report:
        loss = run.train(30)
    assert report.ok and report.batch is None and report.resume_step is None
    assert str(report).startswith("✔ No NaN, inf, spike or divergence · 30 steps")
    (losses,) = report.history.loss.values()
    assert losses.steps == tuple(range(30)) and losses.values[-1] == pytest.approx(loss)
    (name,) = (name for name in report.history.gradient_norm if name.endswith("weight"))
    norm = run.model.weight.grad.norm().item()
    assert report.history.gradient_norm[name].values[-1] == pytest.approx(norm)
    moves = [(b - a).norm().item() for a, b in zip(run.past, run.past[1:], strict=False)]
    assert report.history.update_size[name].values[:-1] == pytest.approx(moves, rel=1e-3)

    frame = report.to_frame()
    assert frame[frame.name == name].update_size.tolist()[:-1] == pytest.approx(moves, rel=1e-3)
    titles = [axes.get_title("left") for axes in report.plot().axes]
    assert titles == ["Loss", "Gradient norm", "Update size"]


def test_a_pause_brings_no_copy_forward(monkeypatch):
    """A copy takes 1 s and a step 2 s, so 1% of the steps' time is one copy in 50."""
    now, copied = [0.0], []

    def draft(keeper, step):
        now[0] += 1
        copied.append(step)

    monkeypatch.setattr(schedule, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(Keeper, "draft", draft)
    run = Regression()
    with watch():
        for step in range(300):
            now[0] += 2 + 1_000 * (step % 70 == 69)
            run.train(1)
    assert len(copied) >= 4
    assert all(50 <= later - earlier <= 62 for earlier, later in itertools.pairwise(copied))


def test_a_long_history_is_bounded_and_keeps_its_peaks():
    column = Column()
    for step in range(10_000):
        column.extend([Moment(step, step)], [1e6 if step == 1_234 else 1.0])
    steps = [moment.updates for moment in column.moments]
    assert len(steps) == len(column.numbers) <= parameter_history.MAX_ENTRIES
    assert steps == sorted(set(steps)) and steps[0] == 0
    assert steps[-500:] == list(range(9_500, 10_000))
    assert column.numbers[steps.index(1_234)] == 1e6


def test_a_divergence_is_announced_and_restore_goes_back_to_before_it(capsys, eager_copies):
    run = Regression()
    with watch() as report:
        run.train(100)
        assert capsys.readouterr().err == ""
        run.train(25, lr=2.0)
        live = capsys.readouterr().err
    assert live.count("Divergence") == 1 and "The run goes on" in live
    (finding,) = report.findings
    assert (finding.kind, finding.severity, finding.op) == ("exploding", "warning", "SGD")
    kept = kept_step(finding)
    report.restore()
    assert f"before step {kept}" in capsys.readouterr().out
    assert torch.equal(run.model.weight, run.past[kept])

    # The momentum and the rate are those of that step too.
    run.train(5)
    assert torch.equal(run.model.weight, run.past[kept + 5])


def test_a_divergence_that_overflows_is_the_cause_of_the_stop(eager_copies):
    run = Regression()
    with pytest.raises(GradientError, match="Divergence"), watch() as report:
        run.train(100)
        run.train(500, lr=2.0)
    (finding,) = report.findings
    assert (finding.kind, finding.severity) == ("exploding", "error")
    assert run.model.weight.isfinite().all() and report.resume_step == len(run.past) - 1
    report.restore()
    assert torch.equal(run.model.weight, run.past[kept_step(finding)])


def test_a_spike_is_announced_and_the_run_goes_on(capsys):
    w = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.Adam([w], lr=1e-3)
    with watch() as report:
        for step in range(40):
            x = torch.full((3,), 1e-7 if step == 25 else 1.0)
            optimizer.zero_grad()
            (w * w / x).mean().backward()
            optimizer.step()
    assert "Step 25: Gradient spike" in capsys.readouterr().err
    assert [(f.kind, f.step, f.op) for f in report.findings] == [("exploding", 25, "div")]
    assert report.history.loss["(w * w / x).mean().backward()"].steps[-1] == 39


def test_a_spike_in_the_first_step_is_told_by_the_second():
    w = torch.nn.Parameter(torch.zeros(3))
    optimizer = torch.optim.Adam([w], lr=0.1)
    with watch() as report:
        for _ in range(6):
            optimizer.zero_grad()
            ((w / (w.norm() + 1e-6) - torch.tensor([1.0, 2.0, 3.0])) ** 2).mean().backward()
            optimizer.step()
    assert [(f.kind, f.step, f.op) for f in report.findings] == [("exploding", 0, "div")]


def test_a_caught_stop_leaves_the_guard_on():
    w = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([w], lr=0.01)
    skipped = []
    with watch() as report:
        for number in range(12):
            x = torch.tensor([1.0, math.nan if number in (3, 8) else 2.0])
            try:
                optimizer.zero_grad()
                (w * x).sum().backward()
                optimizer.step()
            except GradientError:
                skipped.append(number)
    assert skipped == [3, 8]
    assert w.tolist() == pytest.approx([0.9, 0.8])
    assert [finding.phase for finding in report.findings] == ["data"]


def test_the_magic_stops_fixes_and_resumes(notebook, trainer):
    cell = """%%gradwatch -o report
for n in range(start, 6):
    before = weights()
    step(before if n == 4 else [5.0, 5.0])
"""
    notebook.run("start = 0")
    assert isinstance(notebook.attempt(cell).error_in_exec, GradientError)
    report = notebook["report"]
    assert trainer.culprit in report.findings[0].location.source
    assert report.resume_step == 4 and notebook.run("weights() == before")
    assert "resume from step 4" in report.findings[0].explanation
    assert "Before it, in steps 0 to 3: loss 5, " in report.findings[0].explanation
    notebook.run("%gradfix\nstart = report.resume_step")
    notebook.run(cell)
    assert notebook["report"].ok and all(map(math.isfinite, notebook.run("weights()")))


@pytest.mark.parametrize("options", ["--stop", "--steps 1:2", "report"])
def test_the_magic_refuses_other_options(notebook, options):
    error = notebook.attempt(f"%%gradwatch {options}\nran = True").error_in_exec
    assert isinstance(error, UsageError) and "[-o NAME]" in str(error)
    assert "ran" not in notebook.shell.user_ns


def test_a_watch_that_saw_no_gradient_says_so():
    with watch() as report:
        torch.ones(2).log()
    assert "✔" not in str(report) and "No gradient was computed" in report.blind_spots[0]
