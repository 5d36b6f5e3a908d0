"""Histograms, long curves, gains and accumulated steps say what happened."""

import numpy as np
import pytest

from jupyter_gradscope.report.printing import summary
from jupyter_gradscope.source import NOWHERE
from jupyter_gradscope.trace import (
    Census,
    Course,
    Gradient,
    Moment,
    Pass,
    Segment,
    Statistics,
    Value,
)
from jupyter_gradscope.trace.history import MAX_POINTS
from jupyter_gradscope.trace.parameter_history import Column


def odd_numbers(dtype, size):
    limits, numbers = np.finfo(dtype), np.random.default_rng(0).normal(size=size).astype(dtype)
    numbers[:8] = 0, -0.0, limits.max, -limits.tiny, limits.smallest_subnormal, 1, np.inf, np.nan
    return numbers


def assert_counts(histogram, numbers):
    numbers = numbers.astype(float)
    finite = numbers[np.isfinite(numbers)]
    for counts, side in ((histogram.positive, finite), (histogram.negative, -finite)):
        bins = np.searchsorted(histogram.edges, side[side > 0], "right") - 1
        assert counts == tuple(np.bincount(bins, minlength=len(counts)))
    apart = numbers == 0, np.isnan(numbers), numbers == np.inf, numbers == -np.inf
    counted = histogram.zero, histogram.nan, histogram.posinf, histogram.neginf
    assert counted == tuple(map(np.count_nonzero, apart))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("size", [20, 200_000])
def test_every_element_is_counted(dtype, size):
    numbers = odd_numbers(dtype, size)
    for chosen in (numbers, np.delete(numbers, [4, 6, 7])):
        assert_counts(Census.of(chosen).histogram, chosen)


def test_counting_on_a_device_agrees(monkeypatch):
    torch = pytest.importorskip("torch")
    from jupyter_gradscope.capture.torch.full import kept

    monkeypatch.setattr(kept, "_CHUNK", 3000)
    numbers = odd_numbers("float32", 10_000)
    tally, _, figures = kept._count_on_device(torch.tensor(numbers))
    census = kept._census(Value((10_000,), "float32"), tally.numpy(), True, [*map(float, figures)])
    assert_counts(census.histogram, numbers)
    assert census[1:3] == pytest.approx(Census.of(numbers)[1:3])


def test_an_estimate_keeps_the_extremes_and_says_what_it_is():
    statistics = Statistics.of(Census.of_sample(np.zeros(4096), 10**6, (-3.0, 5e5)), 10**6)
    assert statistics.histogram.positive[-1] == statistics.histogram.negative[0] == 1
    assert summary(statistics) == "norm about 5e+05, largest 5e+05, about >99% zeros"


def test_one_outlier_and_a_few_live_rows_show_in_a_large_gradient(network):
    report = network.check("""
        big = np.zeros((300, 200), "float32")
        big[17, 23], big[250, :7] = 5e5, -1e-3
        def loss_of(p):
            wide = tensor(np.ones((300, 200), "float32")) * total(p["head"])
            return total(wide * tensor(big))
        step(loss_of)
    """)
    gradient = report.tensors["wide"].gradient
    bins = gradient.histogram
    assert (bins.positive[-1], sum(bins.positive), sum(bins.negative)) == (1, 1, 7)
    assert bins.edges[-2] <= 5e5 < bins.edges[-1] and ">99% zeros" in summary(gradient)


def test_a_long_run_is_covered_evenly_with_its_extremes():
    course, column = Course(NOWHERE), Column()
    losses, norms = np.random.default_rng(0).uniform(1, 2, (2, 20_000))
    losses[[700, 9_001]], norms[[4_000, 12_345]] = (0.1, 50), (1e-9, 80)
    for step, (loss, norm) in enumerate(zip(losses, norms, strict=True)):
        gradient = Gradient(Value((), "float32"), Value.of_norm((), "float32", norm))
        call = Pass(NOWHERE, [Value.of_number(loss)], gradients=[gradient], light=True)
        course.add(Segment(Moment(step, step)), call)
        column.extend([Moment(step, step)], [norm])
    steps = [point.moment.updates for point in course.points]
    assert len(steps) <= MAX_POINTS and {0, 700, 4_000, 9_001, 12_345, 19_999} <= set(steps)
    for kept in (steps, [moment.updates for moment in column.moments]):
        assert np.diff(kept).min() > 0 and np.diff(kept).max() < 130
    assert (min(column.numbers), max(column.numbers)) == (1e-9, 80)


def test_gain_follows_the_activations_and_each_weight_knows_its_op(network):
    tensors = network.check("step(plain, x * 100, y, lr=0)").tensors
    guess, hidden = tensors["guess"], tensors["hidden"]
    assert guess.gain == pytest.approx(hidden.gradient.largest / guess.gradient.largest)
    head, first = [t for t in tensors.values() if t.op == "parameter" and t.reader]
    assert head.reader == "guess" and "first" in first.name
    assert tensors[first.reader].gain is None


def test_under_accumulation_a_figure_is_one_batchs_and_the_sum_is_there(notebook):
    pytest.importorskip("torch")
    w = notebook.check("""
        import torch
        w = torch.ones(4, requires_grad=True)
        optimizer = torch.optim.SGD([w], 0.01)
        for step in range(30):
            for factor in (1, 2, 3):
                (factor * w).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """).tensors["w"]
    assert (w.step, w.batches, w.gradient.largest, w.summed_norm) == (29, 3, 3, 12)
    assert {each.summed_norm for each in w.history} == {12}
    assert w.history[0].summed_gradient.largest == 6
    assert "in one of its 3 batches" in repr(w) and "summed    norm 12" in repr(w)
