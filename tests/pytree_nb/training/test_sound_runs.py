"""Sound trainings that look like faults. The monitor and `check` must have nothing to say."""

import copy

import pytest
import torch
from faulty_training import Job
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import pytree_nb as pt


class WarmUpAndDecay(Job):
    steps = 24

    def make_optimizer(self):
        optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5)
        self.schedule = lr_scheduler.LambdaLR(optimizer, self.factor)
        return optimizer

    @staticmethod
    def factor(n):
        return n / 10_000 if n < 10 else 1 if n < 16 else (23 - n) / 10_000

    def step(self, step):
        super().step(step)
        self.schedule.step()


class Accumulation(Job):
    steps, to_none = 6, True

    def step(self, step):
        for _ in range(12):
            self.loss().backward()
        self.optimizer.step()
        self.optimizer.zero_grad(self.to_none)


class ZeroedInPlace(Accumulation):
    to_none = False


class ZeroedThroughData(Job):
    def step(self, step):
        loss = self.loss()
        for x in self.model.parameters():
            if x.grad is not None:
                x.grad.data.zero_()
        loss.backward()
        self.optimizer.step()


class AssignedGradients(Job):
    def step(self, step):
        parameters = list(self.model.parameters())
        for x, gradient in zip(
            parameters, torch.autograd.grad(self.loss(), parameters), strict=True
        ):
            x.grad = gradient.clone() if x.grad is None else x.grad.copy_(gradient)
        self.optimizer.step()


class Unfreezing(Job):
    steps = 16

    def make_optimizer(self):
        self.model.blocks.requires_grad_(False).eval()
        self.model.stem.requires_grad_(False)
        return torch.optim.AdamW([*self.model.head.parameters(), *self.model.stem.parameters()])

    def before(self, step):
        if step == 7:
            self.model.requires_grad_().train()
            self.optimizer.add_param_group({"params": self.model.blocks.parameters()})


class FreezingLater(Job):
    steps = 14

    def before(self, step):
        if step == 7:
            self.model.blocks.requires_grad_(False).eval()


class Validation(Job):
    def set_up(self):
        self.held_out = self.model.batch()

    def before(self, step):
        with torch.no_grad():
            self.model.eval()(self.held_out)
        self.model.train()


class NeverInTrainingMode(Job):
    def change_model(self):
        self.model.eval()


class Lora(WarmUpAndDecay):
    def change_model(self):
        self.model.requires_grad_(False).eval()
        self.model.lora = nn.Sequential(nn.Linear(16, 4, False), nn.Linear(4, 2, False))
        nn.init.zeros_(self.model.lora[1].weight)
        self.model.head.register_forward_hook(lambda _, x, y: y + self.model.lora(*x))


class SparseEmbedding(Job):
    def change_model(self):
        self.model.table = nn.Embedding(5000, 2, sparse=True)
        self.model.dense = nn.Embedding(5000, 2)

    def make_optimizer(self):
        rest = [x for name, x in self.model.named_parameters() if "table" not in name]
        return [torch.optim.SparseAdam(self.model.table.parameters()), torch.optim.Adam(rest)]

    def step(self, step):
        self.model.zero_grad()
        rows = torch.randint(5000, (2,))
        (self.loss() + (self.model.table(rows) + self.model.dense(rows)).sum()).backward()
        for optimizer in self.optimizer:
            optimizer.step()


class SeldomChosen(Job):
    steps, name, runs_all = 14, "experts", False

    def change_model(self):
        self.model.add_module(self.name, nn.ModuleList(nn.Linear(2, 2) for _ in range(4)))

    def step(self, step):
        self.optimizer.zero_grad()
        x, chosen = self.model(self.model.batch()), 1 if step == 12 else 0
        layers = self.model.get_submodule(self.name)
        used = [(layer, x[: 8 * (i == chosen)]) for i, layer in enumerate(layers)]
        sum(f(x).square().sum() for f, x in used if len(x) or self.runs_all).backward()
        self.optimizer.step()


class HeadsOfTasks(SeldomChosen):
    name = "heads"


class ExpertsWithNoTokens(SeldomChosen):
    runs_all = True


class Tied(Job):
    def change_model(self):
        first, second = self.model.blocks
        for (name, _), x in zip(list(second.named_parameters()), first.parameters(), strict=True):
            layer, _, key = name.rpartition(".")
            setattr(second.get_submodule(layer), key, x)
        self.model.aliases = [self.model.head]


class Adversarial(Job):
    """The head is a critic, which steps five times for each step of the rest."""

    def make_optimizer(self):
        self.parts = nn.ModuleList([self.model.stem, self.model.blocks]), self.model.head
        self.both = [torch.optim.Adam(x.parameters()) for x in self.parts]
        return self.both

    def step(self, step):
        for turn in (1, 1, 1, 1, 1, 0):
            self.parts[0].requires_grad_(not turn)
            self.both[turn].zero_grad()
            self.loss().backward()
            self.both[turn].step()


class OtherOptimizerUnmonitored(Adversarial):
    def make_optimizer(self):
        return super().make_optimizer()[1]


class OtherOptimizerStartsLater(Job):
    def make_optimizer(self):
        self.later = torch.optim.Adam(self.model.head.parameters())
        return torch.optim.Adam([*self.model.stem.parameters(), *self.model.blocks.parameters()])


class SharedByTwoOptimizers(Job):
    def set_up(self):
        self.second = self.make_optimizer()

    def step(self, step):
        super().step(step)
        self.second.step()


class UpdatedByHand(Job):
    def make_optimizer(self):
        return torch.optim.Adam(self.model.blocks.parameters())

    def step(self, step):
        self.model.zero_grad()
        super().step(step)
        for x in (*self.model.head.parameters(), *self.model.stem.parameters()):
            x.data -= 0.1 * x.grad


class MovingAverage(Job):
    def change_model(self):
        self.model.teacher = copy.deepcopy(self.model).requires_grad_(False)

    def before(self, step):
        self.model.teacher(self.model.batch())
        for mean, x in zip(self.model.teacher.parameters(), self.model.parameters(), strict=False):
            mean.lerp_(x.detach(), 0.01)


class Checkpointed(Job):
    reentrant = False

    def change_model(self):
        for block in self.model.blocks:
            block.forward = lambda x, f=block.forward: checkpoint(
                f, x, use_reentrant=self.reentrant
            )


class Reentrant(Checkpointed):
    reentrant = True


class FindingAScale(Job):
    steps = 36

    def set_up(self):
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)

    def step(self, step):
        self.optimizer.zero_grad()
        self.scaler.scale(self.loss().half().float()).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.005)
        self.scaler.step(self.optimizer)
        self.scaler.update()


class Attacked(Job):
    steps = 5

    def before(self, step):
        for _ in range(20):
            self.model.zero_grad()
            self.loss().backward()


class BatchesUsedFourTimes(Job):
    steps = 30

    def before(self, step):
        if step % 4 == 1:
            self.model.batch = type(self.model).batch(self.model).clone


class OneHot(Job):
    def loss(self):
        wide = nn.functional.one_hot(torch.randint(100_000, (1,)), 100_000)
        self.model.forward = lambda _: type(self.model).forward(self.model, self.model.batch())
        return self.model(wide).square().mean()


class Pruned(Job):
    def before(self, step):
        self.model.head.weight.data[:, 1:] = 0


class PlainSgd(Job):
    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 1e-3)


class Bfloat16WithLargeSteps(Job):
    def make_optimizer(self):
        return torch.optim.AdamW(self.model.bfloat16().parameters(), 2e-2)


class StochasticRounding(Job):
    def make_optimizer(self):
        optimizer = torch.optim.AdamW(self.model.bfloat16().parameters(), 1e-5)
        optimizer.bf16_stochastic_round = True
        return optimizer


class MaskAndLazyLayer(Job):
    def change_model(self):
        self.model.register_buffer("attention_bias", torch.full((4, 4), -torch.inf).triu(1))
        self.model.register_buffer("codes", torch.ones(4).to(torch.float8_e4m3fn))
        self.model.head = nn.LazyLinear(2)


JOBS = [x for x in dict(globals()).values() if isinstance(x, type) and issubclass(x, Job)]


@pytest.mark.parametrize("family", ["mlp", "conv", "attention"])
@pytest.mark.parametrize("job", JOBS)
def test_a_sound_training_has_no_finding(tmp_path, job, family):
    assert job(family).monitored(tmp_path, every=5) == ([], [])
    assert not pt.check(tmp_path)


OPTIMIZERS = [x for x in vars(torch.optim).values() if isinstance(x, type)]


@pytest.mark.parametrize(
    "cls", [x for x in OPTIMIZERS if x.__name__ not in ("Optimizer", "SparseAdam")]
)
def test_each_of_pytorchs_optimizers_is_sound(tmp_path, cls):
    class WithClosure(Job):
        def make_optimizer(self):
            self.model.eval()
            trained = [
                x for x in self.model.parameters() if x.requires_grad_(x.dim() == 2).dim() == 2
            ]
            return cls(trained, lr=0.01)

        def step(self, step):
            batch = self.model.batch()

            def closure():
                self.optimizer.zero_grad()
                (loss := self.model(batch).square().mean()).backward()
                return loss

            self.optimizer.step(closure)

    assert WithClosure().monitored(tmp_path, every=3) == ([], [])


@pytest.mark.parametrize("passed", ["wrapper", "inner"])
@pytest.mark.parametrize("repeats", [False, True])
def test_a_compiled_model_is_compiled_once(tmp_path, passed, repeats):
    torch.compiler.reset()
    job, graphs = Job(), []
    job.model.unused = nn.ModuleDict({"experts": nn.Linear(1, 1)})
    job.optimizer, batch = job.make_optimizer(), job.model.batch()
    used = torch.compile(job.model, backend=lambda x, _: graphs.append(1) or x, fullgraph=True)
    job.loss = lambda inner=job.model: used(batch if repeats else inner.batch()).square().mean()
    job.model = used if passed == "wrapper" else job.model
    found, _ = job.monitored(tmp_path, every=2)
    assert [x.kind for x in found] == (["same_input"] if repeats and passed == "wrapper" else [])
    assert len(graphs) == 1
