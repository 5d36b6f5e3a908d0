"""A light step calls standard layers by a short way, which must do all that the usual one does."""

import copy
import gc
import traceback
import weakref
from collections import OrderedDict

import pytest

from jupyter_gradscope import GradientError, watch

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.LeakyReLU(), nn.LayerNorm(5), nn.Linear(5, 2, False))


def doubling(function):
    return lambda *args: 2 * function(*args)


def patching(owner, name):
    return lambda _, patch: patch.setattr(owner, name, doubling(getattr(owner, name)))


def hook_after_clearing(model, _):
    model[1]._forward_hooks = OrderedDict()
    model[1].register_forward_hook(lambda module, given, out: out + 1)


CHANGES = {
    "a hook": lambda model, _: model[1].register_forward_hook(lambda m, given, out: out + 1),
    "a hook in a new dictionary": hook_after_clearing,
    "a hook on the whole": lambda model, _: model.register_forward_pre_hook(lambda m, x: -x[0]),
    "a layer's forward": lambda model, _: setattr(model[0], "forward", doubling(model[0].forward)),
    "the whole's forward": lambda model, _: setattr(model, "forward", doubling(model.forward)),
    "a class's forward": patching(nn.Linear, "forward"),
    "a class's call": patching(nn.LeakyReLU, "__call__"),
    "every call": patching(nn.Module, "_call_impl"),
    "the function": patching(nn.functional, "linear"),
    "a new weight": lambda model, _: setattr(model[0], "bias", nn.Parameter(torch.ones(5))),
    "a weight that hides": lambda model, _: vars(model[0]).update(bias=torch.ones(5)),
    "a parametrization": lambda model, _: nn.utils.parametrize.register_parametrization(
        model[0], "weight", nn.Tanh()
    ),
    "a setting": lambda model, _: setattr(model[1], "negative_slope", 0.5),
    "another layer": lambda model, _: model.__setitem__(1, nn.Tanh()),
    "a further layer": lambda model, _: model.append(nn.Sigmoid()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls_takes_effect_at_once(change):
    x = torch.linspace(-2, 2, 12).view(4, 3)

    def outputs():
        model, found = build(), []
        with pytest.MonkeyPatch.context() as patch:
            for call in range(5):
                if call == 2:
                    CHANGES[change](model, patch)
                found.append(model(x))
                if call % 2 == 0 and call:
                    found[-1].square().sum().backward()
        return [output.tolist() for output in found]

    expected = outputs()
    with watch() as report:
        assert outputs() == expected
    assert expected[1] != expected[2] and not report.incomplete


def test_an_error_comes_from_the_usual_frames():
    def failure():
        with pytest.raises(RuntimeError) as caught:
            model(torch.ones(2, 3))
        frames = traceback.extract_tb(caught.tb)
        return str(caught.value), caught.value.__context__, [(f.filename, f.lineno) for f in frames]

    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(4, 1))
    expected = failure()
    with watch():
        assert failure() == expected


@pytest.mark.parametrize("kind", [OSError, RuntimeError])
def test_an_error_that_comes_only_once_is_not_lost(kind):
    packed = []

    def pack(tensor):
        packed.append(tensor.shape)
        if len(packed) == 2:
            raise kind("the disk is full")
        return tensor

    saving = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    with watch(), saving, pytest.raises(kind, match="the disk is full"):
        build()(torch.ones(1, 3))
    assert len(packed) == 2


def test_a_checkpoint_may_cut_its_recomputation_short():
    def slope():
        x = torch.ones(2, 3, requires_grad=True)
        loss = checkpoint(build(), x, use_reentrant=False).square().sum()
        torch.autograd.backward([torch.autograd.graph.get_gradient_edge(loss)], [torch.ones(())])
        return x.grad.tolist()

    expected = slope()
    with watch():
        assert slope() == expected


def test_a_replay_has_the_settings_of_its_own_step():
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    optimizer = torch.optim.SGD(model.parameters(), 0)
    nn.init.zeros_(model[0].weight), nn.init.zeros_(model[0].bias)
    with pytest.raises(GradientError) as caught, watch():
        for step in range(5):
            model[1].eps = 0.0 if step == 3 else 1e-5
            optimizer.zero_grad()
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()
    finding = caught.value.report.findings[0]
    assert (finding.op, finding.step) == ("layer_norm", 3)


@pytest.mark.parametrize("whole", [True, False])
def test_a_model_or_layer_that_is_dropped_is_freed(whole):
    with watch():
        model = build()
        model(torch.ones(1, 3)).sum().backward()
        weight = weakref.ref(model[0].weight)
        if whole:
            del model
        else:
            model[0] = nn.Sequential(nn.Dropout(), nn.Linear(3, 5))
            model(torch.ones(1, 3))
        gc.collect()
        assert weight() is None


def test_norms_and_moves_of_mixed_weights_are_those_of_a_copy():
    torch.manual_seed(0)
    shapes = {"a": (7,), "b": (600,), "c": (1,), "d": (64, 64), "e": (3, 3), "large": (300, 300)}
    dtypes = [torch.float32, torch.float64, torch.bfloat16] * 2
    model = nn.ParameterDict(
        {n: torch.randn(s).to(d) for (n, s), d in zip(shapes.items(), dtypes, strict=True)}
    )
    optimizer, expected = torch.optim.SGD(model.parameters(), 0.01), []
    with watch() as report:
        for _ in range(70):
            optimizer.zero_grad()
            sum(weight.sin().sum().float() for weight in model.values()).backward()
            expected.append([copy.deepcopy(model), {n: w.grad.clone() for n, w in model.items()}])
            optimizer.step()
    history, later = report.history, [*(weights for weights, _ in expected[1:]), model]
    for name in shapes:
        rows = [
            (gradients[name], after[name].double() - before[name].double(), before[name])
            for (before, gradients), after in zip(expected, later, strict=True)
        ]
        gradient, move, weight = torch.tensor(
            [[t.detach().double().norm() for t in r] for r in rows]
        ).T
        curves = history.gradient_norm, history.update_size, history.update_ratio
        # The move of a large weight is estimated from a sample.
        tolerance = 0.1 if name == "large" else 0.01 if name == "c" else 1e-4
        for curve, truth in zip(curves, (gradient, move, move / weight), strict=True):
            assert curve[f"model.{name}"].steps == tuple(range(70))
            assert curve[f"model.{name}"].values == pytest.approx(truth.tolist(), rel=tolerance)


def test_one_function_that_is_called_from_two_loops_has_two_places():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x):
        optimizer.zero_grad()
        model(x).abs().sqrt().sum().backward()
        optimizer.step()

    with pytest.raises(GradientError) as caught, watch():
        for warm in range(4):  # noqa: B007
            step(torch.ones(1, 2))
        for late in range(4):
            step(torch.full((1, 2), torch.nan if late == 2 else 1.0))
    assert caught.value.report.resume_at == "late=2"
