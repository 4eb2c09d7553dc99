"""A monitor and the checkpoints of its store, however those are numbered."""

import pytest
import torch
from torch import nn

import pytree_nb as pt
from pytree_nb.storage._open import store_use

pytestmark = pytest.mark.filterwarnings("ignore:.*are hidden from now on")


class Job:
    def __init__(self, store, optimizer=torch.optim.Adam):
        self.store, self.model = store, nn.Linear(2, 2)
        self.optimizer = optimizer(self.model.parameters(), lr=0.01)

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def monitor(self):
        return pt.monitor(self.model, self.optimizer, self.store, every=10)

    def train(self, steps, monitor=None):
        for _ in range(steps):
            self.model(torch.ones(2)).sum().backward()
            self.optimizer.step()
            if monitor:
                monitor.log(loss=100 - monitor.step)

    def monitored(self, steps):
        with self.monitor() as monitor:
            self.train(steps)
        return monitor.step


@pytest.fixture
def restart(monkeypatch):
    return lambda: monkeypatch.setattr(store_use, "_USES", {})


def recorded(store):
    return [row["step"] for row in store.history("grads/bias")]


NUMBERS = {
    "none": lambda epoch, monitor: None,
    "epochs": lambda epoch, monitor: epoch,
    "steps": lambda epoch, monitor: monitor.step,
}


@pytest.mark.slow
@pytest.mark.parametrize("numbers", NUMBERS)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_logged_metric_keeps_the_checkpoint_of_its_moment(tmp_path, numbers, when):
    job, saved = Job(pt.Store(tmp_path, keep_last=1, best=("val", "min"))), []
    with job.monitor() as monitor:
        for epoch, val in enumerate([0.5, 0.1, 0.6, 0.7, 0.8]):
            job.train(2, monitor)
            if when == "before":
                monitor.log(val=val)
            saved.append(job.store.save(job.state, NUMBERS[numbers](epoch, monitor)))
            if when == "after":
                monitor.log(val=val)
    assert (job.store.steps(), job.store.resolve("best")) == ([saved[1], saved[4]], saved[1])


def test_a_metric_that_is_recorded_by_epoch_counts_beside_a_monitor(tmp_path):
    job = Job(pt.Store(tmp_path, keep_last=1, best=("val", "min")))
    with job.monitor() as monitor:
        for epoch, val in enumerate([0.5, 0.1, 0.6, 0.7]):
            job.train(3, monitor)
            job.store.record({}, epoch, metrics={"val": val})
            job.store.save(job.state, epoch)
    assert job.store.steps() == [1, 3]


@pytest.mark.parametrize("numbers", NUMBERS)
def test_a_rewind_keeps_the_records_from_before_its_checkpoint(tmp_path, numbers):
    job, saved = Job(pt.Store(tmp_path)), []
    with job.monitor() as monitor:
        for epoch in range(3):
            job.train(20)
            saved.append(
                job.store.save(job.state, NUMBERS[numbers](epoch, monitor), background=True)
            )
        job.train(10)
    job.store.rewind("latest")
    assert recorded(job.store) == [10, 20, 30, 40, 50, 60]
    job.store.rewind(saved[0])
    assert recorded(job.store) == [10, 20]


@pytest.mark.parametrize("numbers", NUMBERS)
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.SGD])
@pytest.mark.parametrize("loading", ["in place", "by hand"])
def test_a_monitor_counts_on_from_the_restored_step(tmp_path, restart, numbers, optimizer, loading):
    job, saved = Job(pt.Store(tmp_path), optimizer), []
    with job.monitor() as monitor:
        for epoch in range(3):
            job.train(10)
            saved.append(job.store.save(job.state, NUMBERS[numbers](epoch, monitor)))
    restart()
    job = Job(job.store, optimizer)
    if loading == "in place":
        job.store.restore(saved[1], like=job.state)
    else:
        job.model.load_state_dict(job.store.restore(saved[1])["model"])
    job.store.restore(saved[0], like=Job(job.store, optimizer).state)  # a teacher, say
    assert job.monitored(5) == 25
    assert recorded(job.store) == [10, 20]


def test_an_optimizer_that_is_younger_than_its_model_does_not_set_the_step(tmp_path, restart):
    job = Job(pt.Store(tmp_path))
    for round in range(4):
        if round == 3:
            job.optimizer = torch.optim.Adam(job.model.parameters())
        job.store.save(job.state, job.monitored(10))
    for restores in (True, False):
        restart()
        job.store.rewind(40)
        if restores:
            job.store.restore(like=job.state)
        else:
            job.optimizer.load_state_dict(pt.restore(job.store.open()["optimizer"]))
        assert job.monitored(10) == 50
        assert recorded(job.store) == [10, 20, 30, 40, 50]


def test_a_look_at_an_earlier_step_hides_no_record(tmp_path):
    job = Job(pt.Store(tmp_path), torch.optim.SGD)
    job.store.save(job.state, job.monitored(10))
    job.monitored(20)
    job.store.restore(10)
    assert job.monitored(10) == 40
    assert recorded(job.store) == [10, 20, 30, 40]


def test_a_step_that_is_passed_twice_gives_each_checkpoint_its_own_metric(tmp_path):
    job = Job(pt.Store(tmp_path, best=("val", "min")))

    def epoch(val):
        with job.monitor() as monitor:
            job.train(10)
            monitor.log(val=val)
            return job.store.save(job.state)

    first, good = epoch(0.5), epoch(0.1)
    job.store.restore(first, like=job.state)
    epoch(0.9)
    assert [row["val"] for row in job.store.log() if row["kind"] == "checkpoint"] == [0.5, 0.1, 0.9]
    assert job.store.resolve("best") == good


def test_going_on_from_a_checkpoint_shows_the_records_that_led_to_it(tmp_path):
    job = Job(pt.Store(tmp_path))
    for steps in (10, 30):
        job.store.save(job.state, job.monitored(steps))
    own = job.store.history("weights/bias").records()
    job.store.restore(10, like=job.state)
    job.optimizer.param_groups[0]["lr"] = 1  # a trial that is given up
    job.monitored(15)
    job.store.restore(40, like=job.state)
    assert job.monitored(10) == 50
    assert job.store.history("weights/bias").records()[:-1] == own


def test_a_checkpoint_by_epoch_has_the_metrics_and_the_time_of_its_monitors_step(tmp_path):
    job = Job(pt.Store(tmp_path))
    with job.monitor() as monitor:
        for epoch in (1, 2):
            job.train(10, monitor)
            job.model.bias.data[0] = torch.nan if epoch == 2 else 0
            job.store.save(job.state, epoch)
            monitor.log(val=torch.nan)
    rows = [(row["kind"], row["loss"]) for row in job.store.log() if row["step"] == 2]
    assert rows == [("metrics", 98), ("checkpoint", 80)]
    assert [x.step for x in pt.check(job.store) if x.kind == "nan"] == [10, 2]
