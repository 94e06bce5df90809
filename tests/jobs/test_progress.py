import pytest

from outboard.cli.job_display import curve
from outboard.pytorch.v1 import jobs_pb2 as pb
from outboard_workers.jobs.front.progress import Timeline, advanced
from outboard_workers.jobs.member_pb2 import Epoch, Progress


def train(timeline, epochs, best=()):
    """Each epoch has ten steps, and the loss is the step's negative."""
    for epoch in epochs:
        timeline.add_progress(Progress(step=10 * epoch, epoch=epoch, loss=-10 * epoch))
        validation = {"loss": epoch, "confusion": [{"counts": [epoch]}]}
        report = pb.EpochReport(epoch=epoch, step=10 * epoch, validation=validation)
        timeline.add_epoch(Epoch(report=report, best=epoch in best))


def test_a_checkpoint_keeps_nothing_that_came_after_its_step():
    train(first := Timeline(100), range(1, 6), best=(2, 5))
    recorded = advanced(pb.JobStatus(), first.as_of(Progress(step=35, epoch=3)))
    assert [each.epoch for each in recorded.history] == [1, 2, 3]
    assert recorded.validation.confusion[0].counts == [2]
    train(second := Timeline(100), range(4, 8))
    status = advanced(recorded, second.now())
    assert [each.epoch for each in status.history] == [*range(1, 8)]
    assert [point.step for point in status.curve] == [*range(10, 80, 10)]
    assert (status.step, status.validation.epoch) == (70, 2)
    assert not any(each.validation.confusion for each in status.history)


def test_an_epoch_is_kept_whose_last_step_was_committed_before_its_report():
    timeline, committed = Timeline(100), Progress(step=10, epoch=0)
    recorded = advanced(pb.JobStatus(), timeline.as_of(committed))
    train(timeline, [1, 2])
    timeline.forget_until(committed)
    assert [each.epoch for each in advanced(recorded, timeline.now()).history] == [1, 2]


def test_the_history_of_a_long_job_is_an_even_sample():
    timeline, status = Timeline(50_010), pb.JobStatus()
    for first, last in ((1, 2500), (2501, 2600), (2601, 5001)):
        train(timeline, range(first, last + 1))
        status = advanced(status, timeline.now())
        timeline.forget_until(Progress(step=status.step, epoch=status.epoch))
    assert [each.epoch for each in status.history] == [*range(8, 5001, 8), 5001]
    assert 100 <= len(status.curve) <= 200
    for point in status.curve:
        assert point.loss == pytest.approx(-point.step, abs=300)


def test_the_curve_falls_as_the_loss_does():
    points = [(0, 2.0), (50, float("nan")), (100, 1.0)]
    *rows, axis = curve(points, width=21, encoding="ascii")
    assert [row.index("*") - 12 for row in rows] == [0, 1, 2, 3, 4, 5, 6, 7]
    assert (rows[0].split()[0], rows[-1].split()[0], axis.strip()) == ("2", "1", "step 100")
    assert curve(points[:2], 80, "utf-8") == []
