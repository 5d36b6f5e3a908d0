"""One program, written once, must leave the same trace in every framework and mode."""

import functools
import gc
import math
import weakref

import numpy as np
import pytest
from recording import backward_of, leaves_behind, record, source_of

from jupyter_gradscope.trace import probe


class Torch:
    def __init__(self):
        pytest.importorskip("torch")
        import torch

        self.lib = torch
        self.sqrt, self.exp, self.where, self.detach = (
            torch.sqrt,
            torch.exp,
            torch.where,
            torch.detach,
        )
        self.tensor = functools.partial(torch.tensor, dtype=torch.float32)

    def parameter(self, numbers):
        return self.tensor(numbers, requires_grad=True)

    def sum(self, x, axis):
        return x.sum(axis, keepdim=True)

    def gradients(self, loss, *parameters):
        return self.lib.autograd.grad(loss().sum(), parameters, allow_unused=True)

    def trainer(self, loss, parameter, rate):
        optimizer = self.lib.optim.SGD([parameter], lr=rate, momentum=0.5)

        def step():
            optimizer.zero_grad()
            loss().sum().backward()
            optimizer.step()

        return step

    def descend(self, loss, parameter):
        (gradient,) = self.gradients(loss, parameter)
        with self.lib.no_grad():
            parameter.sub_(0.25 * gradient)


class TensorFlow:
    def __init__(self, mode):
        pytest.importorskip("tensorflow")
        import tensorflow as tf

        self.lib = tf
        self.sqrt, self.exp, self.where, self.detach = tf.sqrt, tf.exp, tf.where, tf.stop_gradient
        self.tensor = functools.partial(tf.constant, dtype=tf.float32)
        self.parameter = functools.partial(tf.Variable, dtype=tf.float32)
        compile_ = functools.partial(tf.function, jit_compile=mode == "xla")
        self._built = compile_ if mode != "eager" else lambda function: function

    def sum(self, x, axis):
        return self.lib.reduce_sum(x, axis, keepdims=True)

    def _gradients(self, loss, parameters):
        with self.lib.GradientTape() as tape:
            total = self.lib.reduce_sum(loss())
        return tape.gradient(total, parameters)

    def gradients(self, loss, *parameters):
        return self._built(lambda: self._gradients(loss, parameters))()

    def trainer(self, loss, parameter, rate):
        optimizer = self.lib.keras.optimizers.SGD(rate, momentum=0.5)
        optimizer.build([parameter])
        return self._built(lambda: optimizer.apply(self._gradients(loss, [parameter]), [parameter]))

    def descend(self, loss, parameter):
        self._built(lambda: parameter.assign_sub(0.25 * self._gradients(loss, parameter)))()


class Jax:
    """JAX differentiates arguments, so the loss finds them in the place of what it closes over."""

    def __init__(self, mode):
        self.lib = jax = pytest.importorskip("jax")
        jnp = jax.numpy
        self.sqrt, self.exp, self.where = jnp.sqrt, jnp.exp, jnp.where
        self.detach = jax.lax.stop_gradient
        self.tensor = functools.partial(jnp.array, dtype=jnp.float32)
        self._built = jax.jit if mode == "jit" else lambda function: function
        #: The latest content of each parameter, by its `id`.
        self._content = {}

    def parameter(self, numbers):
        array = self.tensor(numbers)
        self._content[id(array)] = array
        return array

    def sum(self, x, axis):
        return x.sum(axis, keepdims=True)

    def _gradients(self, loss, given):
        cells = [(c, c.cell_contents) for c in loss.__closure__ if id(c.cell_contents) in given]

        def total(*arrays):
            for cell, original in cells:
                cell.cell_contents = arrays[list(given).index(id(original))]
            result = loss().sum()
            for cell, original in cells:
                cell.cell_contents = original
            return result

        return self.lib.grad(total, range(len(given)))(*given.values())

    def gradients(self, loss, *parameters):
        return self._built(lambda: self._gradients(loss, self._content))()[: len(parameters)]

    def _stepper(self, loss, key, update, state):
        @self._built
        def advance(array, state):
            return update(array, *self._gradients(loss, {key: array}), state)

        def step():
            nonlocal state
            self._content[key], state = advance(self._content[key], state)

        return step

    def trainer(self, loss, parameter, rate):
        optax = pytest.importorskip("optax")
        optimizer = optax.sgd(rate, momentum=0.5)

        def update(array, gradient, state):
            change, state = optimizer.update(gradient, state)
            return optax.apply_updates(array, change), state

        return self._stepper(loss, id(parameter), update, optimizer.init(parameter))

    def descend(self, loss, parameter):
        self._stepper(loss, id(parameter), lambda w, g, _: (w - 0.25 * g, None), None)()


@pytest.fixture(params=["torch", "eager", "graph", "xla", "jax", "jit"])
def lib(request):
    if request.param in ("jax", "jit"):
        return Jax(request.param)
    return Torch() if request.param == "torch" else TensorFlow(request.param)


def test_ops_have_neutral_names_operand_order_and_exact_spans(lib):
    weights = lib.parameter([[1.0, 4.0]])

    def loss():
        return lib.sum(1 - 3 / lib.sqrt(weights), 1)

    with record() as seen:
        lib.gradients(loss, weights)

    root, quotient, difference = seen.only("sqrt"), seen.only("div"), seen.only("sub")
    assert source_of(root) == "lib.sqrt(weights)"
    assert source_of(quotient) == "3 / lib.sqrt(weights)"
    assert root.site.span.function.endswith("loss")
    assert root.site.span.namespace is globals()
    assert quotient.inputs[1] is root.outputs[0]
    assert (quotient.inputs[0].literal, quotient.inputs[0].high) == (True, 3)
    assert (difference.inputs[0].high, difference.inputs[1]) == (1, quotient.outputs[0])
    assert (difference.outputs[0].low, difference.outputs[0].high) == (-2, -0.5)
    assert {"axis": (1,), "keepdims": True}.items() <= seen.named("sum")[0].attrs.items()


def test_backward_ops_carry_each_ops_own_gradients(lib):
    weights, unused = lib.parameter([0.0, 4.0]), lib.parameter([1.0])
    with record() as seen:
        lib.gradients(lambda: 2 * lib.sqrt(weights), weights, unused)

    (call,) = seen.passes
    assert [backward.forward.name for backward in call.ops] == ["sum", "mul", "sqrt"]
    (backward,) = backward_of(call, "sqrt")
    assert probe.array(backward.incoming[0]).tolist() == [2, 2]
    assert probe.array(backward.outgoing[0]).tolist() == [math.inf, 0.5]
    assert call.roots[0].high == 4
    found = {target.variable.name: gradient for target, gradient in call.gradients}
    assert found["weights"].high == math.inf
    assert found["unused"] is None
    assert call.gradients[0].target is backward.forward.inputs[0]


def test_a_gradient_has_its_exact_norm_beyond_the_range_of_squares(lib):
    weights, huge = lib.parameter([1.0, 1.0]), lib.tensor([3e30, 4e30])
    with record() as seen:
        lib.gradients(lambda: weights * huge, weights)
    assert seen.passes[0].gradients[0].value.norm == pytest.approx(5e30)


def test_edges_run_through_booleans_and_detach_but_tracking_does_not(lib):
    weights, gate, data = lib.parameter([1.0, 2.0]), lib.parameter([1.0, -1.0]), lib.tensor([5, 6])

    def loss():
        return lib.where(gate > 0, weights, lib.detach(lib.exp(weights)) * data)

    with record() as seen:
        lib.gradients(loss, weights)

    leaves = leaves_behind(seen.passes[0].roots[0])
    assert {leaf.variable.name for leaf in leaves if leaf.variable} == {"weights", "gate"}
    assert [leaf.high for leaf in leaves if not leaf.variable and not leaf.literal] == [6]
    tracked = {
        name: seen.only(name).outputs[0].tracked for name in ("gt", "exp", "detach", "where")
    }
    assert tracked == {"gt": False, "exp": True, "detach": False, "where": True}
    assert seen.only("where").inputs[0] is seen.only("gt").outputs[0]


def test_the_probe_runs_an_op_again_also_in_float64(lib):
    weights = lib.parameter([1.0, 100.0])
    with record() as seen:
        lib.gradients(lambda: lib.exp(weights), weights)

    op = seen.only("exp")
    assert probe.statistics(op.outputs[0]).posinf == 1
    assert probe.rerun(op).outputs[0][1] == math.inf
    wide = probe.rerun(op, [np.array([2.0, 1.0])], wide=True)
    np.testing.assert_allclose(wide.gradients[0], [2 * math.e, math.exp(100)])


def test_an_optimizer_step_is_one_update(lib):
    weights = lib.parameter([1.0, 2.0])
    with record() as seen:
        step = lib.trainer(lambda: weights * weights, weights, 0.25)
        for _ in range(3):
            step()

    assert seen.recorder.trace.step_count == 3
    update = seen.updates[0]
    (change,) = update.changes
    assert (update.optimizer.upper(), update.settings["lr"], update.settings["momentum"]) == (
        "SGD",
        0.25,
        0.5,
    )
    assert update.built_at.span.function.endswith("trainer")
    numbers = [probe.array(v).tolist() for v in (change.gradient, change.after)]
    assert numbers == [[2, 4], [0.5, 1]]
    assert (change.before.low, change.before.high) == (1, 2)
    assert len(change.state) == 1
    assert {u.changes[0].variable for u in seen.updates} == {change.variable}


def test_a_hand_written_update_ends_a_step(lib):
    weights = lib.parameter([1.0, 2.0])
    with record() as seen:
        for _ in range(2):
            lib.descend(lambda: weights * weights, weights)

    assert [update.optimizer for update in seen.updates] == [None, None]
    assert [update.changes[0].after.high for update in seen.updates] == [1, 0.5]
    # An array of JAX's never changes.
    assert isinstance(lib, Jax) or any(thing is weights for thing in seen.announced)


def test_steps_outside_the_range_are_counted_but_not_traced(lib):
    weights = lib.parameter([1.0])
    with record(steps=slice(2, 3)) as seen:
        step = lib.trainer(lambda: lib.exp(weights), weights, 0.01)
        for _ in range(5):
            step()

    assert seen.recorder.trace.step_count == 5
    assert len(seen.named("exp")) == 1
    assert seen.only("exp").inputs[0].high < 0.95


def test_data_that_is_not_finite_has_the_users_name(lib):
    weights, features = lib.parameter([1.0, 2.0]), lib.tensor([1.0, math.nan])
    with record() as seen:
        lib.gradients(lambda: weights * features, weights)

    data = seen.only("mul").inputs[1]
    assert (data.name, data.has_nan, data.literal, data.producer) == ("features", True, False, None)


def test_the_trace_keeps_no_tensor_of_the_users_alive(lib):
    weights = lib.parameter([1.0, 2.0])
    with record() as seen:
        result = lib.gradients(lambda: lib.exp(weights), weights)[0]
        alive = weakref.ref(result)
        del result
        gc.collect(0)
        assert alive() is None
    assert probe.array(seen.passes[0].gradients[0].value) is not None
