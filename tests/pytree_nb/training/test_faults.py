"""Each fault is put into a sound training, which is its twin."""

import contextlib
import copy
import io
import os
import warnings

import pytest
import torch
from faulty_training import Job
from torch import nn

import pytree_nb as pt

FAMILIES = ["mlp", "conv", "attention"]


class NewHead(Job):
    expected = "not_optimized", 1, "head"

    def set_up(self):
        self.model.head = nn.Linear(16, 2)


class PlainList(Job):
    expected = "not_optimized", 1, "blocks"

    def change_model(self):
        blocks = list(self.model.blocks)
        del self.model.blocks
        self.model.blocks = blocks


class MovedParameter(Job):
    expected = "not_optimized", 1, "gain"

    def change_model(self):
        self.model.gain = nn.Parameter(torch.ones(2)).to(torch.float64)
        self.model.head.register_forward_hook(lambda _, __, y: y * self.model.gain)


class UnfrozenOnly(Job):
    expected, steps = ("not_optimized", 7, "stem"), 12

    def make_optimizer(self):
        self.model.stem.requires_grad_(False)
        return torch.optim.AdamW(x for x in self.model.parameters() if x.requires_grad)

    def before(self, step):
        self.model.stem.requires_grad_(step >= 7)


class Detached(Job):
    expected = "no_gradient", 1, "stem"

    def change_model(self):
        self.model.stem.register_forward_hook(lambda _, __, y: y.detach())


class Unused(Job):
    expected = "no_gradient", 1, "pooler"

    def change_model(self):
        self.model.pooler = nn.Linear(16, 16)


class ZeroedTooLate(Job):
    expected, to_none = ("no_gradient", 1, "*"), True

    def step(self, step):
        self.loss().backward()
        self.optimizer.zero_grad(self.to_none)
        self.optimizer.step()


class ZeroedTooLateInPlace(ZeroedTooLate):
    to_none = False


class ZeroRate(Job):
    expected = "not_updated", 1, "head"

    def make_optimizer(self):
        rest = [*self.model.stem.parameters(), *self.model.blocks.parameters()]
        return torch.optim.Adam(
            [{"params": self.model.head.parameters(), "lr": 0}, {"params": rest}]
        )


class ScheduleNeverStepped(Job):
    expected, steps = ("not_updated", 1, "*"), 12

    def set_up(self):
        torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: step / 100)


class Overwritten(Job):
    expected = "not_updated", 1, "head"

    def set_up(self):
        self.saved = copy.deepcopy(self.model.head.state_dict())

    def before(self, step):
        self.model.head.load_state_dict(self.saved)


class Bfloat16(Job):
    expected = "rounded_away", 1, "blocks.*."

    def change_model(self):
        self.model.bfloat16()


class Bfloat16AfterWarmUp(Bfloat16):
    expected, steps = ("rounded_away", 12, "blocks.*."), 18

    def set_up(self):
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: min(n / 10, 1))

    def step(self, step):
        super().step(step)
        self.schedule.step()


class NotZeroed(Job):
    expected = "not_zeroed", 2, "*"

    def step(self, step):
        self.loss().backward()
        self.optimizer.step()


class ZeroedOnlySometimes(NotZeroed):
    expected = "not_zeroed", 3, "*"

    def step(self, step):
        super().step(step)
        if step % 2:
            self.optimizer.zero_grad()


class LeftInEval(Job):
    expected, steps = ("eval_mode", 7, "blocks"), 12

    def before(self, step):
        if step == 7:
            self.model.eval()


class DeadUnits(Job):
    expected = "dead_units", 1, "blocks.1."

    def change_model(self):
        self.model.get_submodule(self.model.before_relu()).bias.data[1:] = -100


class SameBatch(Job):
    expected = "same_input", 2, ""

    def set_up(self):
        batch = self.model.batch()
        self.model.batch = batch.clone


class ScalerSkipsAll(Job):
    expected, steps, fused = ("steps_skipped", 1, ""), 30, False

    def make_optimizer(self):
        self.scaler = torch.amp.GradScaler("cpu")
        return torch.optim.AdamW(self.model.parameters(), fused=self.fused)

    def step(self, step):
        self.optimizer.zero_grad()
        self.scaler.scale(self.loss() * (torch.inf if step >= self.expected[1] else 1)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


class ScalerSkipsFromTheMiddle(ScalerSkipsAll):
    expected, steps, fused = ("steps_skipped", 7, ""), 36, True


class NoStep(Job):
    expected = "steps_skipped", 1, ""

    def step(self, step):
        self.optimizer.zero_grad()
        self.loss().backward()


class ClippedBeforeUnscaling(ScalerSkipsAll):
    expected, steps = ("clipped_scaled", 1, ""), 8

    def step(self, step):
        self.optimizer.zero_grad()
        self.scaler.scale(self.loss()).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self.scaler.step(self.optimizer)
        self.scaler.update()


class StateCleared(Job):
    expected = "optimizer_reset", 7, ""

    def before(self, step):
        if step == 7:
            self.optimizer.state.clear()


class OptimizerMadeAgain(Job):
    expected, steps = ("optimizer_reset", 7, ""), 12

    def before(self, step):
        if step == 7:
            self.optimizer = self.make_optimizer()


class FrozenNorm(Job):
    expected = "frozen_drifts", 1, "blocks.0.1"

    def change_model(self):
        self.model.blocks[0].requires_grad_(False)


class OverflowInStatistics(ScalerSkipsAll):
    expected, steps = ("nan", 7, "blocks.*.1.running_mean"), 12

    def step(self, step):
        self.optimizer.zero_grad()
        output = self.model(self.model.batch() * (torch.inf if step == 7 else 1))
        self.scaler.scale(output.square().mean()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


ANYWHERE = [
    *(NewHead, PlainList, MovedParameter, UnfrozenOnly, Detached, Unused, ZeroedTooLate),
    *(ZeroedTooLateInPlace, ZeroRate, ScheduleNeverStepped, Overwritten, Bfloat16),
    *(Bfloat16AfterWarmUp, NotZeroed, ZeroedOnlySometimes, LeftInEval, DeadUnits, SameBatch),
    *(ScalerSkipsAll, ScalerSkipsFromTheMiddle, NoStep, ClippedBeforeUnscaling, StateCleared),
    OptimizerMadeAgain,
]
CASES = [(job, family) for job in ANYWHERE for family in FAMILIES]
CASES += [(FrozenNorm, "conv"), (OverflowInStatistics, "conv")]


@pytest.mark.parametrize(("job", "family"), CASES)
def test_a_fault_is_said_once_and_stored_with_its_first_step_and_place(tmp_path, job, family):
    found, said = job(family).monitored(tmp_path, every=1000)
    kind, step, path = job.expected
    assert [(x.kind, x.step) for x in found] == [(kind, step)]
    assert path in found[0].path and bool(found[0].path) == bool(path)
    assert len(said) == 1 and found[0].message in said[0] and " Usually " in said[0]
    assert list(pt.check(tmp_path)) == list(found)


@pytest.mark.parametrize("job", [Detached, ZeroedTooLateInPlace, ZeroRate, DeadUnits, Bfloat16])
@pytest.mark.every_case
def test_what_follows_from_a_fault_in_the_records_is_no_second_finding(tmp_path, job):
    job().monitored(tmp_path, every=1, activations=True)
    assert [x.kind for x in pt.check(tmp_path)] == [job.expected[0]]


def test_nan_in_a_buffer_is_recorded_and_found_once(tmp_path):
    OverflowInStatistics("conv").monitored(tmp_path, every=2)
    rows = pt.history(tmp_path, "buffers/blocks.0.1.running_mean")
    assert [(x["step"], x["nan"]) for x in rows] == [(2, 0), (4, 0), (6, 0), (8, 16), (10, 16)]
    assert [x.kind for x in pt.check(tmp_path)] == ["nan"]


def test_a_batch_that_begins_to_repeat_is_found(tmp_path):
    class Later(Job):
        steps = 40

        def before(self, step):
            if step == 8:
                self.model.batch = self.model.batch().clone

    assert [x.kind for x in Later().monitored(tmp_path, every=10)[0]] == ["same_input"]


@pytest.mark.parametrize("loads_optimizer", [False, True])
def test_resuming_without_the_optimizers_state_is_a_reset(tmp_path, loads_optimizer):
    first, second, store = Job(), Job(), pt.Store(tmp_path)
    first.monitored(store)
    store.save({"model": first.model, "optimizer": first.optimizer}, 8)
    state = {"model": second.model} | ({"optimizer": second.optimizer} if loads_optimizer else {})
    store.restore(like=state, where=[*state])
    found = [(x.kind, x.step) for x in second.monitored(store)[0]]
    assert found == ([] if loads_optimizer else [("optimizer_reset", 9)])


@pytest.mark.parametrize("was_training", [True, False])
def test_a_loop_that_restores_eval_mode_does_not_lose_that_fault(tmp_path, was_training):
    def attempt(steps):
        job = Job()
        state = {"model": job.model.train(was_training), "optimizer": job.optimizer}
        with pt.resume(tmp_path, state, every=5, monitor={"on_finding": "raise"}) as loop:
            for step in loop.batches(range(steps)):
                job.step(step)
                job.model.train(job.model.training and loop.step != 5)

    for _ in range(3):
        with (
            pytest.raises(pt.TrainingError, match="eval_mode at step 6")
            if was_training
            else contextlib.nullcontext()
        ):
            attempt(20)


class LateHead(Unused):
    def loss(self):
        return super().loss() + (self.model.pooler(torch.ones(16)).sum() if self.is_late else 0)


class LateLoss(Job):
    def loss(self):
        return super().loss() * self.is_late


class LateRate(Job):
    def step(self, step):
        self.optimizer.param_groups[0]["lr"] = 1e-3 * self.is_late
        super().step(step)


class LateBatch(SameBatch):
    def step(self, step):
        if self.is_late:
            vars(self.model).pop("batch", None)
        super().step(step)


@pytest.mark.parametrize("job", [LateHead, LateLoss, LateRate, LateBatch])
@pytest.mark.every_case
def test_a_finding_that_later_steps_disprove_is_withdrawn(tmp_path, job):
    job = job()
    job.steps, job.before = 16, lambda step: setattr(job, "is_late", step > 10)
    found, said = job.monitored(tmp_path, every=4)
    assert len(said) == 1 and not found and not pt.check(tmp_path)
    assert pt.runs(tmp_path)[0]["health"] == "finite"


@pytest.mark.parametrize(("kind", "step"), [("not_zeroed", 21), ("not_optimized", 20)])
def test_a_fault_in_the_middle_of_a_run_is_not_left_until_the_next_record(tmp_path, kind, step):
    def before(step):
        if step == 20 and kind == "not_zeroed":
            job.optimizer.zero_grad = lambda: None
        elif step == 20:
            job.model.head = nn.Linear(16, 2)

    job = Job()
    job.steps, job.before = 30, before
    (found,), _ = job.monitored(tmp_path, every=1000)
    assert (found.kind, found.step) == (kind, step) and "the look before was" in found.message


def test_a_run_that_ends_before_its_first_record_has_a_report_with_its_fault(tmp_path):
    NotZeroed().monitored(tmp_path / "bad"), Job().monitored(tmp_path / "good")
    pt.report(tmp_path / "bad", tmp_path / "report.html")
    assert [x["step"] for x in pt.history(tmp_path / "bad", "weights/head.bias")] == [8]
    assert "its monitor found no fault" in pt.check(tmp_path / "good")[0].message


@pytest.mark.parametrize("job", [Unused, DeadUnits, ZeroedTooLateInPlace, NewHead])
@pytest.mark.every_case
def test_the_advice_to_ignore_silences_the_monitor_and_check(tmp_path, job):
    _, (said,) = job().monitored(tmp_path / "first")
    ignore = said.split('ignore="')[1].removesuffix('".')
    assert job().monitored(tmp_path / "second", every=1, ignore=ignore) == ([], [])
    assert not pt.check(tmp_path / "second")


def test_a_layer_that_is_not_registered_can_be_ignored(tmp_path):
    assert PlainList().monitored(tmp_path, ignore="blocks") == ([], [])


def test_a_model_can_be_scripted_and_mapped_at_any_step(tmp_path):
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(3, 2)
    optimizer = torch.optim.SGD(model.parameters())
    with (
        warnings.catch_warnings(action="error", category=pt.PytreeWarning),
        pt.monitor(model, optimizer, tmp_path, every=2, activations=True),
    ):
        for _ in range(3):
            optimizer.zero_grad()
            (model(torch.randn(2)) + torch.vmap(model)(x)).sum().backward()
            optimizer.step()
            assert torch.jit.script(model)(x).equal(model(x))


def test_the_monitor_says_when_another_optimizer_has_taken_over(tmp_path):
    class Switch(Job):
        steps = 20

        def before(self, step):
            if step == 7:
                self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, 0.9)

    found, (said,) = Switch().monitored(tmp_path)
    assert not found and "since step 6, so the monitor records nothing" in said
    assert [(x.kind, x.step) for x in pt.check(tmp_path)] == [("unchecked", 7)]


def test_a_check_that_fails_stops_no_training_and_leaves_no_all_clear(tmp_path):
    job = Job()
    job.model.head.track_running_stats = True  # and it has no statistics
    found, said = job.monitored(tmp_path, every=2, on_finding="raise")
    assert not found and all("failed, and is off" in x for x in said)
    assert [(x.kind, x.step) for x in pt.check(tmp_path)] == [("unchecked", 1)]


@pytest.mark.parametrize("ignore", ["not_optimized", "head", ["same_input", "h*"]])
@pytest.mark.every_case
def test_an_ignored_fault_is_neither_said_nor_stored(tmp_path, ignore):
    assert NewHead().monitored(tmp_path, every=1, ignore=ignore) == ([], [])
    assert not pt.check(tmp_path)


def test_ignoring_a_path_leaves_the_rest(tmp_path):
    (found,), _ = NewHead().monitored(tmp_path, ignore="head.bias")
    assert found.path == "head.weight"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ignore": "not_optimised"}, "Did you mean not_optimized"),
        ({"ignore": "haed"}, "names no part"),
        ({"ignore": [len]}, "as text"),
        ({"on_finding": "stop"}, '"warn" or "raise"'),
    ],
)
@pytest.mark.every_case
def test_a_wrong_option_is_an_error_at_once(tmp_path, options, words):
    with pytest.raises(ValueError, match=words):
        Job().monitored(tmp_path, **options)


@pytest.mark.parametrize(("job", "step"), [(NewHead, 5), (ScalerSkipsAll, 0)])
def test_an_exception_comes_as_it_happens_and_the_fault_is_stored_first(tmp_path, job, step):
    job = job()
    monitor = pt.monitor(job.model, job.optimizer, tmp_path, on_finding="raise")
    with pytest.raises(pt.TrainingError, match=job.expected[0]) as raised:
        job.train()
    assert monitor.step == step
    assert list(pt.check(tmp_path)) == [raised.value.finding]
    monitor.close()


def test_the_warning_points_at_the_loop_and_comes_again_in_a_second_training(tmp_path):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("default")
        for name in "ab":
            job = NewHead()
            with pt.monitor(job.model, job.optimizer, tmp_path / name):
                job.train()
    assert [x.filename.endswith("faulty_training.py") for x in said] == [True, True]


def test_sweeps_copies_and_reports_show_a_fault(tmp_path):
    NewHead().monitored(tmp_path / "sweep/bad", every=4)
    Job().monitored(tmp_path / "sweep/good", every=4)
    health = {os.path.basename(x["run"]): x["health"] for x in pt.runs(tmp_path / "sweep")}
    assert health == {"bad": "not_optimized at step 1", "good": "finite"}
    pt.copy(tmp_path / "sweep/bad", tmp_path / "copy")
    assert [x.kind for x in pt.check(tmp_path / "copy")] == ["not_optimized"]
    assert [x.kind for x in pt.check(tmp_path / "copy", "*head*")] == ["not_optimized"]
    assert not pt.check(tmp_path / "copy", "*stem*")
    assert "not_optimized: usually the layer was added" in repr(pt.check(tmp_path / "copy"))


def test_a_fault_that_is_found_again_after_a_restart_is_listed_once(tmp_path):
    for _ in range(2):
        NewHead().monitored(tmp_path)
    assert [(x.kind, x.step) for x in pt.check(tmp_path)] == [("not_optimized", 1)]


class SpectralNorm(Job):
    def change_model(self):
        nn.utils.parametrizations.spectral_norm(self.model.head)


@pytest.mark.parametrize(
    "job", [NewHead, Unused, NotZeroed, DeadUnits, SameBatch, Bfloat16, SpectralNorm]
)
@pytest.mark.every_case
def test_following_a_suspicion_changes_no_bit(tmp_path, job):
    (watched := job("conv")).monitored(tmp_path, every=3)
    state = torch.get_rng_state()
    (plain := job("conv")).train()
    assert not pt.diff(
        (watched.model, watched.optimizer, state),
        (plain.model, plain.optimizer, torch.get_rng_state()),
    )


def test_a_copy_or_a_pickle_of_the_model_has_no_hook_of_ours(tmp_path):
    job = Job()
    job.model.register_forward_hook(contextlib.nullcontext().__exit__)
    with pt.monitor(job.model, job.optimizer, tmp_path, every=2, activations=True):
        job.step(1)
        assert len(job.model._forward_hooks) == 2 and job.model.head._forward_hooks
        torch.save(job.model, file := io.BytesIO())
        copied = copy.deepcopy(job.model)
    assert b"pytree_nb" not in file.getvalue()
    assert [len(x._forward_hooks) for x in (copied, copied.head, job.model)] == [1, 0, 1]
    assert not copied._forward_hooks_with_kwargs and not vars(job.model._forward_hooks)


def test_a_monitor_that_was_left_open_says_nothing_of_the_next_training(tmp_path):
    job = Job()
    with pt.monitor(job.model, job.optimizer, tmp_path / "first") as first:
        job.train()
        job.optimizer, job.steps = job.make_optimizer(), 12
        assert job.monitored(tmp_path / "second") == ([], [])
    assert not first.findings
