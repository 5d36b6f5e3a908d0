"""MirroredStrategy on two logical CPU devices. One process runs `mirrored_scenarios.py`."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from jupyter_gradscope import load

pytestmark = pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")

PROGRAM = Path(__file__).with_name("mirrored_scenarios.py")
STEPS, BAD_STEP = 4, 2

HEALTHY = ["check-loop-eager", "check-fit-graph", "watch-loop-graph"]
#: With the op that must be blamed, and the replica.
FAULTS = {
    "check-fit-graph-data": ("matmul", 1),
    "check-synced-eager-slope": ("sqrt", 1),
    "check-synced-eager-data": ("matmul", 1),
}
STOPS = {
    "stop-loop-eager-slope": ("sqrt", 1),
    "stop-loop-graph-slope-0": ("sqrt", 0),
    "watch-fit-eager-slope": ("sqrt", 1),
    "watch-fit-graph-slope-0": ("sqrt", 0),
    "watch-synced-graph-slope": ("sqrt", 1),
}
BOTH = "check-loop-eager-slope-01"


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirrored")
    scenarios = [f"guarded-{name}" for name in (*HEALTHY, *FAULTS, *STOPS, BOTH)]
    command = [sys.executable, PROGRAM, folder, *scenarios, "restored"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr

    def read(name):
        stem = name if name == "restored" else f"guarded-{name}"
        return load(folder / f"{stem}.json"), json.loads((folder / f"{stem}.facts").read_text())

    return read


def alarms(report):
    return [finding for finding in report.findings if finding.severity != "note"]


@pytest.mark.parametrize("scenario", HEALTHY)
def test_a_healthy_run_is_quiet_and_unchanged(outcome, scenario):
    report, facts = outcome(scenario)
    assert facts == {"stopped": False, "threads": 0, "intact": True}
    assert (report.ok, report.blind_spots) == (True, ())
    assert f"{STEPS} steps" in str(report)
    assert f"{2 * STEPS} gradient calls" in str(report)


def test_a_mirrored_variable_is_one_tensor(outcome):
    tensors = outcome("check-fit-graph")[0].tensors.values()
    names = [tensor.name.rpartition("/")[2] for tensor in tensors if tensor.op == "parameter"]
    assert sorted(names) == ["beta", "bias", "gamma", "kernel", "kernel"]


@pytest.mark.parametrize(("scenario", "expected"), [*FAULTS.items(), *STOPS.items()])
def test_the_replica_of_birth_is_named(outcome, scenario, expected):
    report, _ = outcome(scenario)
    (finding,) = alarms(report)
    assert (finding.op, finding.rank, finding.step) == (*expected, BAD_STEP)
    assert finding.location.file.endswith(PROGRAM.name)
    assert f"replica {finding.rank}" in str(report)


@pytest.mark.parametrize("scenario", STOPS)
def test_a_stop_leaves_every_copy_intact_and_no_thread(outcome, scenario):
    report, facts = outcome(scenario)
    assert (facts["stopped"], facts["intact"], facts["threads"]) == (True, True, 0)
    assert report.resume_step == BAD_STEP
    features, labels = sorted(report.batch.values(), key=np.size, reverse=True)
    assert (features.shape, labels.shape) == ((4, 3), (4, 1))
    assert labels[1, 0] == 0  # so they are the failing replica's


def test_a_fault_on_both_replicas_is_one_finding(outcome):
    report, _ = outcome(BOTH)
    assert [finding.rank for finding in alarms(report)] == [0]
    assert "replicas 0 and 1" in str(report)


def test_restore_puts_back_every_copy(outcome):
    assert outcome("restored")[1] == {"intact": True}
