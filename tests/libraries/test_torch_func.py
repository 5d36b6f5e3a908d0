"""`torch.func.grad` and `vmap`."""

import pytest

SETUP = """
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8, False), torch.nn.Linear(8, 2, False))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
x, y = torch.randn(3, 16, 4), torch.randn(3, 16, 2)
"""
PRELUDE = """
import torch
from torch.func import functional_call, grad, vmap

def distance(weights, x, y):
    guess = functional_call(model, weights, (x,))
    return torch.sqrt(((guess - y) ** 2).sum(-1)).mean()

def per_sample(weights, x, y):
    gradients = vmap(grad(distance), in_dims=(None, 0, 0))(weights, x, y)
    return {name: each.mean(0) for name, each in gradients.items()}
"""
LOOP = """for inputs, targets in zip(x, y):
    params = {{name: weight.detach() for name, weight in model.named_parameters()}}
    gradients = {}(params, inputs, targets)
    for name, weight in model.named_parameters():
        weight.grad = gradients[name]
    optimizer.step()
"""
TRANSFORMS = pytest.mark.parametrize("transform", ["grad(distance)", "per_sample"])


@pytest.fixture(autouse=True)
def _prelude(stack):
    stack.notebook.run(PRELUDE)


@TRANSFORMS
def test_what_is_differentiated_has_the_users_names(stack, transform):
    report = stack.healthy(SETUP, LOOP.format(transform), steps=3)
    assert report.tensors["params['0.weight']"].gradient.norm > 0
    assert report.tensors["guess"].module == "model.1"


@TRANSFORMS
def test_a_fault_gets_an_exact_fix(stack, transform):
    train = LOOP.format(transform)
    finding = stack.alarm(SETUP + "x[1, 5] = y[1, 5] = 0", train)
    assert (finding.op, finding.step, finding.fixes[0].exact) == ("sqrt", 1, True)
    assert "index 5" in finding.explanation and "params['1.weight']" in finding.explanation
    stack.mend(train)


def test_a_fix_is_tried_on_the_axes_that_the_mapped_function_sees(stack):
    setup = """
        def spread(scale, a, b):
            return torch.sqrt((((a - b) * scale) ** 2).sum(0)).sum()

        points = torch.randn(3, 5, 4)
        pairwise = vmap(vmap(grad(spread), (None, None, 2)), (None, 2, None))
    """
    train = "gradients = pairwise(torch.ones(3, 5), points, points)"
    (fix, *_) = stack.alarm(setup, train).fixes
    assert fix.verified and "vector_norm((a - b) * scale, dim=0)" in fix.diff
    stack.notebook.run(f"%gradfix\n{train}")
    assert stack.notebook["gradients"].isfinite().all()


def test_backward_through_a_mapped_function(stack):
    stack.notebook.run("""
        def one(x, y):
            return torch.sqrt(((model(x) - y) ** 2).sum())
    """)
    train = """for inputs, targets in zip(x, y):
    optimizer.zero_grad()
    vmap(one)(inputs, targets).mean().backward()
    optimizer.step()"""
    stack.healthy(SETUP, train, steps=3)
    assert stack.alarm(SETUP + "x[2, 0] = y[2, 0] = 0", train).step == 2
    stack.mend(train)
