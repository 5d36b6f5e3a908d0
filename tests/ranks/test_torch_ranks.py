"""Two real processes over gloo. One launch runs every scenario; see `torch_scenarios.py`."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from jupyter_gradscope import load

PROGRAM = Path(__file__).with_name("torch_scenarios.py")
STEPS, BAD_STEP = 4, 2
STYLES = ("ddp", "no_sync", "by_hand", "gather", "fsdp")

HEALTHY = [f"guarded-{guard}-{style}" for guard in ("stop", "watch") for style in STYLES]
#: The style, the fault on rank 1, and the op that must be blamed for it.
FAULTS = [
    *((style, "slope", "sqrt") for style in STYLES),
    *((style, "data", "linear") for style in ("ddp", "gather", "fsdp")),
    ("fsdp", "shard", "sqrt"),
]
STOPS = [
    (guard, *fault)
    for guard in ("stop", "watch")
    for fault in (*FAULTS, ("ddp", "loss", "log"), ("ddp", "buffer", "div"))
]
SCENARIOS = [
    "from_the_start-fsdp",
    *HEALTHY,
    *(f"guarded-check-{style}-{fault}" for style, fault, _ in FAULTS),
    *(f"guarded-{guard}-{style}-{fault}" for guard, style, fault, _ in STOPS),
    *("guarded-check-ddp-slope-01", "guarded-check-ddp-spike", "guarded-check-ddp-buffer-0"),
    *("resumed-stop-fsdp", "resumed-watch-ddp", "restored-ddp", "restored-fsdp"),
    *("numeric-gather", "numeric-fsdp", "alone-stop-0", "alone-watch-1"),
    *("uneven-watch", "independent-watch", "piped-watch"),
    *("in_one_update-stop", "in_one_update-watch", "moved-check", "moved-watch"),
    *("too_large_to_copy", "all_by_hand-stop", "all_by_hand-watch"),
]


class Outcome(NamedTuple):
    folder: Path
    facts: list[dict]

    def rank(self, rank):
        return load(self.folder / f"run.rank{rank}.json")


@pytest.fixture(scope="module")
def outcomes(torchrun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    status, output = torchrun(PROGRAM, folder, *SCENARIOS, folder=folder)
    assert status == 0, output
    return {
        name: Outcome(
            folder / name, [json.loads((folder / name / f"{r}.facts").read_text()) for r in (0, 1)]
        )
        for name in SCENARIOS
    }


def alarms(report):
    return [finding for finding in report.findings if finding.severity != "note"]


def assert_born_on_rank_1(outcome, op):
    (cause,) = alarms(outcome.rank(1))
    assert (cause.rank, cause.op, cause.step) == (1, op, BAD_STEP)
    assert cause.location.file.endswith(PROGRAM.name)

    (arrival,) = alarms(outcome.rank(0))
    assert "arrived from" in str(arrival)
    assert (arrival.location, arrival.fixes, arrival.step) == (None, (), BAD_STEP)
    assert arrival.rank != 0

    (merged,) = alarms(load(outcome.folder))
    assert (merged.rank, merged.explanation) == (1, cause.explanation)


@pytest.mark.parametrize("scenario", HEALTHY)
def test_a_healthy_run_is_quiet_and_unchanged(outcomes, scenario):
    outcome = outcomes[scenario]
    assert outcome.facts == [{"stopped": None, "step": STEPS, "intact": True}] * 2
    report = load(outcome.folder)
    assert (report.ok, report.blind_spots) == (True, ())
    assert f"{STEPS} steps" in str(report)
    assert "on 2 ranks" in str(report)


@pytest.mark.parametrize(("style", "fault", "op"), FAULTS)
def test_only_the_rank_of_birth_is_blamed(outcomes, style, fault, op):
    assert_born_on_rank_1(outcomes[f"guarded-check-{style}-{fault}"], op)


@pytest.mark.parametrize(("guard", "style", "fault", "op"), STOPS)
def test_all_ranks_stop_together_with_their_state_intact(outcomes, guard, style, fault, op):
    outcome = outcomes[f"guarded-{guard}-{style}-{fault}"]
    for facts in outcome.facts:
        assert (facts["step"], facts["intact"]) == (BAD_STEP, True)
        assert f"resume from step {BAD_STEP}" in facts["stopped"]
    assert_born_on_rank_1(outcome, op)
    assert alarms(outcome.rank(0))[0].rank == 1


def test_a_group_and_a_model_that_are_made_inside_the_check(outcomes):
    outcome = outcomes["from_the_start-fsdp"]
    assert_born_on_rank_1(outcome, "sqrt")
    report = load(outcome.folder)
    assert report.findings[0].fixes[0].verified
    assert report.tensors["body.0.weight"].shape == (4, 3)
    assert f"step {BAD_STEP} of {BAD_STEP + 1} · rank 1" in str(report)
    assert "rank 1" in report._repr_html_()


def test_a_fault_on_both_ranks_is_one_finding(outcomes):
    report = load(outcomes["guarded-check-ddp-slope-01"].folder)
    (finding,) = alarms(report)
    assert finding.rank == 0
    assert "ranks 0 and 1" in finding.explanation


def test_another_ranks_spike_is_not_blamed_on_the_optimizer(outcomes):
    assert_born_on_rank_1(outcomes["guarded-check-ddp-spike"], "div")


def test_a_broadcast_buffer_is_the_senders_fault(outcomes):
    outcome = outcomes["guarded-check-ddp-buffer-0"]
    (cause,) = alarms(load(outcome.folder))
    assert (cause.rank, cause.op) == (0, "div")
    assert all(finding.location is None for finding in alarms(outcome.rank(1)))


@pytest.mark.parametrize("scenario", ["resumed-stop-fsdp", "resumed-watch-ddp"])
def test_training_on_after_a_stop_equals_a_run_without_the_fault(outcomes, scenario):
    assert outcomes[scenario].facts == [{"intact": True}] * 2


@pytest.mark.parametrize("style", ["ddp", "fsdp"])
def test_one_rank_restores_by_itself(outcomes, style):
    assert outcomes[f"restored-{style}"].facts == [{"intact": True}, {"intact": False}]


def test_numeric_on_one_rank_calls_no_collective_again(outcomes):
    assert load(outcomes["numeric-fsdp"].folder).ok
    report = load(outcomes["numeric-gather"].folder)
    assert report.ok
    assert report.blind_spots == ("On rank 0: --numeric could not call Summed again.",)


@pytest.mark.parametrize(("scenario", "rank"), [("alone-stop-0", 0), ("alone-watch-1", 1)])
def test_a_rank_that_is_guarded_alone_stops_only_at_the_end(outcomes, scenario, rank):
    outcome = outcomes[scenario]
    assert [facts["step"] for facts in outcome.facts] == [STEPS, STEPS]
    assert "nothing was put back" in outcome.facts[rank]["stopped"]
    report = load(outcome.folder)
    assert report.blind_spots[0] == f"There is no report from rank {1 - rank}."
    assert [finding.rank for finding in alarms(report)] == [1 if rank else None]
    assert report.resume_step is None


def test_uneven_inputs_do_not_wait_for_a_rank_that_has_finished(outcomes):
    report = load(outcomes["uneven-watch"].folder)
    assert report.ok
    assert not any("did not come" in sentence for sentence in report.blind_spots)


def test_ranks_that_share_nothing_stop_by_themselves(outcomes):
    healthy, stopped = outcomes["independent-watch"].facts
    assert healthy == {"stopped": None, "step": 4}
    assert stopped["step"] == BAD_STEP
    assert "sqrt" in stopped["stopped"]


def test_messages_between_two_ranks_call_no_meeting(outcomes):
    report = load(outcomes["piped-watch"].folder)
    assert (report.ok, report.blind_spots) == (True, ())


@pytest.mark.parametrize("guard", ["stop", "watch"])
def test_an_update_that_fails_in_one_shard_is_undone_in_all(outcomes, guard):
    outcome = outcomes[f"in_one_update-{guard}"]
    assert outcome.facts == [{"step": BAD_STEP, "intact": True}] * 2
    assert_born_on_rank_1(outcome, "SpoilsOneShard")


@pytest.mark.parametrize("guard", ["check", "watch"])
def test_a_sharded_model_can_be_moved_during_and_after(outcomes, guard):
    assert outcomes[f"moved-{guard}"].facts == [{"intact": True}] * 2


def test_a_watch_that_cannot_replay_still_names_the_rank(outcomes):
    outcome = outcomes["too_large_to_copy"]
    assert [(facts["step"], facts["intact"]) for facts in outcome.facts] == [(BAD_STEP, True)] * 2
    assert_born_on_rank_1(outcome, "gradient")
    assert "FSDP has freed its weights" in load(outcome.folder).findings[0].explanation


@pytest.mark.parametrize("guard", ["stop", "watch"])
def test_a_hand_written_sum_and_update_are_undone(outcomes, guard):
    outcome = outcomes[f"all_by_hand-{guard}"]
    assert outcome.facts == [{"intact": True}] * 2
    assert_born_on_rank_1(outcome, "sqrt")
    assert outcome.rank(0).resume_step == outcome.rank(1).resume_step == BAD_STEP


def test_files_of_other_runs_are_not_mixed_in(outcomes, tmp_path):
    source = outcomes["guarded-check-ddp-slope"].folder
    for rank in (0, 1):
        shutil.copy(source / f"run.rank{rank}.json", tmp_path)
    assert load(tmp_path / "run.json").findings == load(source).findings

    shutil.copy(source / "run.rank1.json", tmp_path / "warmup.rank1.json")
    with pytest.raises(ValueError, match="are both rank 1's"):
        load(tmp_path)
    assert not load(tmp_path / "run.json").ok

    (tmp_path / "run.rank1.json").unlink()
    with pytest.raises(ValueError, match="saved under different names"):
        load(tmp_path)

    stale = json.loads((source / "run.rank1.json").read_text())
    stale["run"]["launch"] = "an earlier one"
    (tmp_path / "run.rank1.json").write_text(json.dumps(stale))
    with pytest.raises(ValueError, match="from different runs"):
        load(tmp_path / "run.json")

    (tmp_path / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match=r"no \.json report"):
        load(tmp_path / "empty")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("run.json", "run.rank1.json"),
        ("epoch3.json", "epoch3.rank1.json"),
        ("rank0_seed1.json", "rank0_seed1.rank1.json"),
        ("rank1_epoch3.json", "rank1_epoch3.json"),
        ("report_1.json", "report_1.json"),
    ],
)
def test_a_name_gets_the_rank_unless_it_has_it(outcomes, tmp_path, name, written):
    outcomes["guarded-check-ddp-slope"].rank(1).save(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [written]


SCRIPT = """\
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
w = torch.ones(2, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=0.1)
loss = torch.sqrt(((w - 1) ** 2).sum())
loss.backward()
dist.all_reduce(w.grad)
optimizer.step()
dist.destroy_process_group()
"""


def test_the_command_line_saves_each_rank_and_edits_once(torchrun, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    options = "--fix", "--out", "run.json"
    status, output = torchrun("-m", "jupyter_gradscope", "run", *options, script, folder=tmp_path)
    assert status == 1, output
    assert output.count("fixed train.py") == output.count("another rank applies its fixes") == 1
    assert [path.read_text() for path in tmp_path.glob("*.orig")] == [SCRIPT]
    assert "vector_norm" in script.read_text()
    report = load(tmp_path)
    assert [finding.location.line for finding in alarms(report)] == [7]
    assert "ranks 0 and 1" in str(report)
