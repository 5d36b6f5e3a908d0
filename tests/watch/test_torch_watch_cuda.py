"""A watch and a stop on a GPU, where the backward pass has a thread of its own."""

import functools
import warnings

import pytest

from jupyter_gradscope import GradientError, check, watch

torch = pytest.importorskip("torch")
from torch_loops import BAD_STEP, LOOPS, Loop, Scaled, assert_same, batches, train  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Fused(Scaled):
    def make_optimizer(self, parameters):
        return torch.optim.AdamW(parameters, 0.01, fused=True)


@pytest.mark.parametrize(
    "guard", [watch, functools.partial(check, stop=True)], ids=["watch", "stop"]
)
@pytest.mark.parametrize("style", [*LOOPS, Fused])
def test_a_stopped_run_resumes_like_one_that_never_failed(guard, style):
    loop, reference = style("cuda"), style("cuda")
    with pytest.raises(GradientError), guard() as report:
        train(loop, spoiled=True)
    train(reference, steps=slice(BAD_STEP))
    assert report.findings[0].location.source.endswith("# the culprit"), str(report)
    assert report.findings[0].fixes[0].verified
    assert report.resume_step == BAD_STEP
    assert all(tensor.is_cuda for tensor in report.batch.values())
    for each in (loop, reference):
        train(each, steps=slice(BAD_STEP + 1, None))
    assert_same(loop.state(), reference.state())


@pytest.mark.parametrize("style", [Loop, Fused])
def test_a_step_waits_for_the_device_about_once(monkeypatch, style):
    monkeypatch.setenv("JUPYTER_GRADSCOPE_RESTORE_MB", "0")  # its copies are spaced by time
    loop, batch = style("cuda"), next(batches("cuda"))
    loop.scaler = torch.amp.GradScaler("cuda", init_scale=16)  # a step that overflows is replayed

    def waits(steps):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                for _ in range(steps):
                    loop.step(*batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return [f"{w.filename}:{w.lineno}" for w in caught if "synchronizing" in str(w.message)]

    waits(8)
    own = waits(24)
    with watch():
        waits(2)
        places = waits(24)
    assert 24 <= len(places) - len(own) <= 27, "\n".join(places)
