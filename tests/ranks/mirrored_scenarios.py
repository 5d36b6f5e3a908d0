"""What `test_mirrored.py` runs on two logical CPU devices, which only a new process can have."""

import faulthandler
import json
import sys
import threading
import warnings
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import jupyter_gradscope
from jupyter_gradscope import CaptureWarning, GradientError

STEPS, BAD_STEP, BATCH = 4, 2, 8
GUARDS = {
    "check": jupyter_gradscope.check,
    "stop": lambda: jupyter_gradscope.check(stop=True),
    "watch": jupyter_gradscope.watch,
}

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def distance(weights, outputs):
    return tf.sqrt(tf.square(outputs * weights))


@dataclass
class Trainer:
    """`fault` strikes the replicas `on` at `BAD_STEP`."""

    style: str
    compiled: bool
    fault: str = ""
    on: str = "1"

    def build(self):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            layers = keras.layers
            norm = layers.BatchNormalization(synchronized=self.style == "synced")
            stack = [keras.Input((3,)), layers.Dense(4, use_bias=False), norm, layers.Dense(1)]
            self.model = keras.Sequential(stack)
            self.optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
            self.optimizer.build(self.model.trainable_variables)
            self.model.compile(self.optimizer, distance, run_eagerly=not self.compiled)
        return self

    def data(self, steps):
        random = np.random.default_rng(0)
        x = random.normal(size=(STEPS * BATCH, 3)).astype("float32")
        y = random.uniform(1, 2, size=(STEPS * BATCH, 1)).astype("float32")
        rows = [BAD_STEP * BATCH + int(replica) * BATCH // 2 + 1 for replica in self.on]
        if self.fault == "slope":
            y[rows] = 0
        if self.fault == "data":
            x[rows] = np.nan
        return tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH).take(steps)

    def step(self, x, y):
        weights = self.model.trainable_variables
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(distance(y, self.model(x, training=True))) / BATCH
        self.optimizer.apply(tape.gradient(loss, weights), weights)

    def train(self, steps=STEPS):
        if self.style == "fit":
            self.model.fit(self.data(steps), shuffle=False, verbose=0)
            return

        def run(batch):
            strategy.run(self.step, args=batch)

        run = tf.function(run) if self.compiled else run
        for batch in strategy.experimental_distribute_dataset(self.data(steps)):
            run(batch)

    def state(self):
        """Every replica's copy of the weights, buffers and optimizer state."""
        variables = [*self.model.variables, *self.optimizer.variables]
        copies = (c for v in variables for c in strategy.experimental_local_results(v.value))
        return np.concatenate([np.ravel(copy.numpy()) for copy in copies])


def unchecked(style, compiled, steps, known={}):  # noqa: B006
    if (style, compiled, steps) not in known:
        trainer = Trainer(style, compiled).build()
        trainer.train(steps)
        known[style, compiled, steps] = trainer.state()
    return known[style, compiled, steps]


def guarded(guard, style, mode, fault="", on="1"):
    trainer = Trainer(style, mode == "graph", fault, on)
    facts, threads = {"stopped": False}, threading.active_count()
    if guard != "check":
        trainer.build()
    start = trainer.build if guard == "check" else lambda: trainer
    try:
        with GUARDS[guard]() as report:
            start().train()
    except GradientError:
        facts["stopped"] = True
    facts["threads"] = threading.active_count() - threads
    if facts["stopped"] or not fault:
        expected = unchecked(style, trainer.compiled, BAD_STEP if fault else STEPS)
        tolerance = 1e-5 * trainer.compiled  # a tensor that is sent out cannot be fused away
        facts["intact"] = np.allclose(trainer.state(), expected, rtol=0, atol=tolerance)
    return report, facts


def restored():
    trainer = Trainer("loop", False, "slope").build()
    before = trainer.state()
    with jupyter_gradscope.check() as report:
        trainer.train()
    report.restore()
    return report, {"intact": np.array_equal(trainer.state(), before)}


def main(folder, *scenarios):
    warnings.simplefilter("error", CaptureWarning)
    for scenario in scenarios:
        faulthandler.dump_traceback_later(120, exit=True)
        name, *arguments = scenario.split("-")
        report, facts = globals()[name](*arguments)
        report.save(Path(folder, f"{scenario}.json"))
        Path(folder, f"{scenario}.facts").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
