"""Folders that the Trainer, Lightning, Orbax and PyTorch wrote in real short runs."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from reads import reading_weights_fails, state_of

import pytree_nb as pt

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::pytree_nb.PytreeWarning")]
SPOILT = "transformer.h.0.mlp.c_fc.weight"


def train(folder, wrap=lambda model: model, spoil_at=None, resume=None, **options):
    """Gives the trainer, and the model's weights at each step."""
    import transformers as tf

    torch.manual_seed(0)
    config = tf.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=16, n_positions=8)
    model, weights = wrap(tf.GPT2LMHeadModel(config)), {}

    class Watch(tf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == spoil_at:
                model.get_parameter(SPOILT).data[0, 0] = torch.nan
            weights[state.global_step] = {k: x.clone() for k, x in model.state_dict().items()}

    data = [{"input_ids": x, "labels": x} for x in torch.arange(32).reshape(4, 8) % 16]
    settings = {
        "max_steps": 8,
        "save_steps": 2,
        "logging_steps": 2,
        "learning_rate": 0.01,
        "report_to": "none",
    } | options
    arguments = tf.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings)
    trainer = tf.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data, callbacks=[Watch()]
    )
    trainer.train(resume)
    return trainer, weights


@pytest.fixture(scope="module")
def diverged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer") / "out"
    options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "eval_loss"}
    return folder, *train(folder, spoil_at=6, **options)


@pytest.fixture
def copy(diverged, tmp_path):
    return shutil.copytree(diverged[0], tmp_path / "moved")


def test_a_trainers_folder_has_its_steps_metrics_and_best(diverged):
    folder, trainer, weights = diverged
    before, run = state_of(folder), pt.open_run(folder)
    assert (run.steps(), run.latest_step(), run.tags()) == ([2, 4, 6, 8], 8, {})
    losses = [x["eval_loss"] for x in trainer.state.log_history if "eval_loss" in x]
    np.testing.assert_array_equal([row["eval_loss"] for row in run.log()], losses)
    assert run.resolve("best") == trainer.state.best_global_step == 4
    assert not pt.diff(f"{folder}@best", weights[4], "transformer")
    assert run.first_nonfinite() == (6, [SPOILT])
    assert (SPOILT, "nan", 6) in [(x.path, x.kind, x.step) for x in pt.check(folder)]
    mean = pt.restore(run.average([2, 4]))[SPOILT]
    np.testing.assert_allclose(mean, (weights[2][SPOILT] + weights[4][SPOILT]) / 2, rtol=1e-6)
    norms = [row["l2"] for row in run.history(SPOILT)][:2]
    np.testing.assert_allclose(norms, [weights[n][SPOILT].norm() for n in (2, 4)], rtol=1e-6)
    assert state_of(folder) == before


def test_the_second_look_reads_no_weights(copy, monkeypatch):
    def look():
        run = pt.open_run(copy)
        found = (
            run.log(),
            run.history(),
            pt.check(copy),
            run.first_nonfinite(),
            pt.show(f"{copy}@4"),
        )
        return repr(found)

    first = look()
    reading_weights_fails(monkeypatch)
    assert look() == first


def test_a_step_restores_into_the_live_model(diverged):
    folder, trainer, weights = diverged
    pt.open_run(folder).restore(2, trainer.model)
    assert torch.equal(trainer.model.lm_head.weight, weights[2]["lm_head.weight"])


def test_a_step_that_is_being_written_or_rotated_away_costs_no_other(copy):
    run = pt.open_run(copy)
    assert run.steps() == [2, 4, 6, 8]
    (copy / "checkpoint-8/trainer_state.json").unlink()
    (copy / "checkpoint-8/model.safetensors").write_bytes(b"half")
    (copy / "checkpoint-6/trainer_state.json").write_text('{"log_hist')
    shutil.rmtree(copy / "checkpoint-2")
    with pytest.warns(pt.PytreeWarning, match="checkpoint-6/trainer_state.json is damaged"):
        assert [(row["step"], row["nonfinite"]) for row in run.log()] == [(2, 0), (4, 0), (6, 1)]
    assert [x.step for x in pt.check(copy) if x.kind == "unreadable"] == [6]
    assert pt.open(copy).step == 6
    with pytest.raises(pt.CheckpointError, match="names its best step in checkpoint-6"):
        run.resolve("best")


def test_a_folder_that_two_runs_wrote_to_says_so_and_names_no_best_or_latest(copy):
    train(copy, max_steps=4, learning_rate=0.5)
    with pytest.warns(pt.PytreeWarning, match="more than one run.*checkpoint-4.*checkpoint-8"):
        assert pt.open_run(copy).steps() == [2, 4, 6, 8]
        with pytest.raises(FileNotFoundError, match="its best step cannot be told"):
            pt.open(f"{copy}@best")
        with pytest.raises(pt.CheckpointError, match=r"latest step .* cannot be told"):
            pt.open(copy)


def test_a_resumed_run_is_one_run_and_the_model_from_before_is_called_older(tmp_path):
    train(tmp_path, max_steps=4)[0].save_model()
    os.utime(tmp_path / "model.safetensors", (1e9, 1e9))
    train(tmp_path, resume=True)
    assert pt.open_run(tmp_path).steps() == [2, 4, 6, 8]
    with pytest.warns(pt.PytreeWarning, match="checkpoint-8 was written later"):
        pt.open(tmp_path)


def test_a_best_step_that_is_gone_is_not_replaced_by_another(copy):
    shutil.rmtree(copy / "checkpoint-4")
    with pytest.raises(
        FileNotFoundError, match="calls 'checkpoint-4' its best step, and that is gone"
    ):
        pt.open(f"{copy}@best")
    assert pt.open_run(copy, best=("eval_loss", "min")).resolve("best") == 2


def test_a_final_model_beside_the_steps_is_what_the_folder_opens_and_is_checked_too(copy):
    shutil.copy(copy / "checkpoint-6/model.safetensors", copy)
    for step in (6, 8):
        shutil.rmtree(copy / f"checkpoint-{step}")
    assert (pt.open(copy).step, pt.open(f"{copy}@latest").step) == (None, 4)
    (found,) = [x for x in pt.check(copy) if x.kind == "nan"]
    assert found.path == SPOILT
    assert "in model.safetensors beside the steps" in found.message


def test_an_adapters_run_has_the_names_of_its_files(tmp_path):
    import peft
    from safetensors.torch import load_file

    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    train(tmp_path, lambda model: peft.get_peft_model(model, lora), max_steps=6, save_total_limit=2)
    run = pt.open_run(tmp_path)
    assert run.steps() == [4, 6]
    assert not pt.diff(run.open(4), load_file(tmp_path / "checkpoint-4/adapter_model.safetensors"))
    with pytest.raises(FileNotFoundError, match="metric_for_best_model was not set"):
        run.open("best")


def test_a_trainers_folder_in_a_bucket_is_a_run(s3, diverged):
    from web import files_of

    for key, data in files_of(diverged[0]).items():
        s3.plain(s3.prefix).put(key, data)
    run = pt.open_run(f"{s3.url}/out", **s3.direct)
    assert (run.resolve("best"), run.first_nonfinite()) == (4, (6, [SPOILT]))
    assert pt.open(f"{s3.url}/out/checkpoint-*@4", **s3.direct).step == 4


def fit(folder, callbacks, logger=True, scores=(3.0, 1.0, 2.0, 2.5), name="val"):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, criterion):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.layer, self.weights = torch.nn.Linear(2, 1), {}

        def training_step(self, batch, _):
            self.log("count", float(self.global_step + 1))
            return self.hparams.criterion(self.layer(batch), torch.ones(2, 1))

        def on_train_batch_end(self, *_):
            self.weights[self.global_step] = self.layer.weight.detach().clone()

        def validation_step(self, *_):
            self.log_dict({name: scores[self.current_epoch], "acc": 0.5})

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    data, module = torch.utils.data.DataLoader(torch.randn(8, 2), 2), Module(torch.nn.MSELoss())
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    logs = logger and lightning.pytorch.loggers.CSVLogger(folder)
    lightning.Trainer(
        default_root_dir=folder,
        logger=logs,
        max_epochs=4,
        log_every_n_steps=1,
        callbacks=callbacks,
        accelerator="cpu",
        **quiet,
    ).fit(module, data, data)
    return module.weights


def saver(**options):
    from lightning.pytorch.callbacks import ModelCheckpoint

    return ModelCheckpoint(**options)


def test_lightnings_folders_have_their_steps_metrics_and_best(tmp_path, monkeypatch):
    best = saver(monitor="val", save_top_k=2, filename="{epoch}-{val:.2f}", save_last=True)
    weights = fit(tmp_path, [best, saver(every_n_train_steps=6, save_top_k=-1)])
    before = state_of(tmp_path)
    for folder in ("", "lightning_logs", "lightning_logs/version_0/checkpoints/*.ckpt"):
        run = pt.open_run(tmp_path / folder)
        rows = [(x["step"], x["count"], x["val"], x["best"]) for x in run.log() if x["checkpoint"]]
        assert rows[:3] == [(6, 6, None, False), (8, 8, 1, True), (12, 12, 2, False)]
    assert [(x["step"], x["count"]) for x in run.log()] == [(n, n) for n in range(1, 17)]
    last = torch.load(best.last_model_path, weights_only=False)["global_step"]
    assert run.tags() == {"last": last}
    restored = run.restore("best", where="state_dict")
    assert torch.equal(restored["state_dict"]["layer.weight"], weights[8])
    assert run.first_nonfinite() is None
    mean = pt.restore(run.average([6, 12]), where="state_dict")["state_dict"]["layer.weight"]
    np.testing.assert_allclose(mean, (weights[6] + weights[12]) / 2, rtol=1e-6)
    assert state_of(tmp_path) == before
    reading_weights_fails(monkeypatch)
    means = [row["mean"] for row in pt.open_run(tmp_path).history("state_dict/layer.weight")]
    np.testing.assert_allclose(means, [weights[n].mean() for n in run.steps()], rtol=1e-5)


def test_lightnings_versions_and_monitors_are_not_chosen_between(tmp_path):
    fit(tmp_path, [saver(monitor="val", save_last="link"), saver(monitor="acc", filename="acc")])
    with pytest.raises(FileNotFoundError, match="a best step for each of val, acc"):
        pt.open(f"{tmp_path}@best")
    fit(tmp_path, [saver()])
    with pytest.raises(ValueError, match="several runs of Lightning") as raised:
        pt.open_run(tmp_path)
    assert pt.open_run(str(raised.value).split("'")[-2]).steps() == [16]


def test_a_lightning_file_that_is_half_written_or_of_another_run_is_named(tmp_path):
    for _ in range(2):
        fit(tmp_path, [saver(dirpath=tmp_path)], logger=False)
    (tmp_path / "epoch=4-step=20.ckpt").write_bytes(b"PK\3\4")
    rows = pt.open_run(tmp_path).log()
    assert [(x["step"], bool(x["error"])) for x in rows] == [(16, True), (20, True)]
    assert "of different runs" in rows[0]["error"]


@pytest.mark.parametrize("scores", [(9.0, 8.0, 7.0, 6.0), (9.0, 4.0, 7.0, 6.0)])
def test_two_lightning_runs_in_one_folder_name_no_best(tmp_path, scores):
    options = {"dirpath": tmp_path, "monitor": "val", "filename": "{epoch}-{val:.2f}"}
    fit(tmp_path, [saver(**options)], logger=False)
    fit(tmp_path, [saver(**options)], logger=False, scores=scores)
    with (
        pytest.warns(pt.PytreeWarning, match="more than one run"),
        pytest.raises(FileNotFoundError, match="its best step cannot be told"),
    ):
        pt.open(f"{tmp_path}@best")


@pytest.mark.parametrize("names", [{}, {"step_prefix": "gpt2", "step_format_fixed_length": 4}])
def test_an_orbax_managers_folder_is_a_run(tmp_path, monkeypatch, names):
    import jax.numpy as jnp
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(best_fn=lambda x: x["loss"], best_mode="min", **names)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step, loss in {10: 0.5, 20: 0.1, 30: float("inf")}.items():
            manager.save(
                step, args=ocp.args.StandardSave({"w": jnp.full(3, loss)}), metrics={"loss": loss}
            )
    first = min(x for x in tmp_path.iterdir() if x.name.endswith("10"))
    shutil.copytree(first, tmp_path / "40.orbax-checkpoint-tmp-0")
    run = pt.open_run(tmp_path)
    assert [(x["step"], x["loss"]) for x in run.log()] == [(10, 0.5), (20, 0.1), (30, np.inf)]
    with pytest.raises(FileNotFoundError, match=r"does not record which step is the best.*best="):
        run.open("best")
    assert pt.open_run(tmp_path, best=("loss", "min")).resolve("best") == manager.best_step() == 20
    np.testing.assert_allclose(pt.restore(run.average([10, 20]))["w"], 0.3)
    reading_weights_fails(monkeypatch)
    assert pt.open_run(tmp_path).first_nonfinite() == (30, ["w"])


def test_an_orbax_step_that_lacks_its_commit_file_is_unfinished(tmp_path):
    import orbax.checkpoint as ocp

    atomicity = ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE)
    options = ocp.CheckpointManagerOptions(atomicity_options=atomicity)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(4, step)}))
    (tmp_path / "2/commit_success.txt").unlink()
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        assert pt.open_run(tmp_path).steps() == list(manager.all_steps()) == [1]


def plain_loop(folder, lr):
    from torch.utils.tensorboard import SummaryWriter

    model, store = torch.nn.Linear(2, 1), pt.Store(folder)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    with SummaryWriter(folder / "tb") as writer:
        for step in range(1, 9):
            (loss := (model(torch.ones(2)) - 9).square().mean()).backward()
            optimizer.step(), optimizer.zero_grad()
            writer.add_scalar("val/loss", loss.item(), step)
            if step % 4 == 0:
                store.save({"model": model, "optimizer": optimizer}, step, metadata={"lr": lr})


def test_ten_runs_are_ranked_plotted_slimmed_and_mirrored_from_the_command_line(
    tmp_path, monkeypatch, capsys, s3
):
    import transformers as tf

    from pytree_nb._cli import main

    def command(line):
        capsys.readouterr()
        assert main([*line.split(), "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    trainers, evaluated = {}, {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4}
    for lr in (0.001, 0.03, 0.01):
        options = {"learning_rate": lr, "metric_for_best_model": "eval_loss", **evaluated}
        trainers[lr] = train(f"sweep/trainer{lr}", report_to="tensorboard", **options)
    for seed in range(3):
        scores = (9.0, 5.0 + seed, 8.0, 9.0)
        fit(tmp_path / "sweep", [saver(monitor="val_loss")], scores=scores, name="val_loss")
    for lr in (0.01, 0.02, 0.03, 0.04):
        plain_loop(tmp_path / f"sweep/plain{lr}", lr)

    rows = command("runs sweep --best *val*loss=min --plot *val*loss -o all.svg")
    lr, (trainer, weights) = min(trainers.items(), key=lambda x: x[1][0].state.best_metric)
    best, *rest = rows
    assert (len(rest), best["run"], best["learning_rate"]) == (9, f"sweep/trainer{lr}", lr)
    assert (best["best_eval_loss"], best["best_step"]) == (trainer.state.best_metric, 8)
    assert [x["best_val_loss"] for x in rest if x["best_val_loss"]] == [5, 6, 7]
    assert all(row["run"] in (tmp_path / "all.svg").read_text() for row in rows)

    for i, row in enumerate(rest):
        if "plain" in row["run"]:
            assert len(command(f"slim {row['run']} --steps all --where model --yes")) == 2
        else:
            leaves = "state_dict" if "lightning" in row["run"] else "*"
            command(f"copy {row['run']}@best slim/{i} --where {leaves}")
            assert pt.runs(f"slim/{i}")[0]["last_step"] == row["last_step"]

    keys = {k: x for k, x in s3.options().items() if isinstance(x, str)}
    bucket = " ".join(f"--storage-option {key}={value}" for key, value in keys.items())
    assert [len(command(f"copy {best['run']} {s3.url} {bucket}")) for _ in range(2)] == [2, 0]
    logged = [(x["step"], x["loss"]) for x in trainer.state.log_history if "loss" in x]
    assert [(x["step"], x["loss"]) for x in command(f"log {s3.url} {bucket}")] == logged
    command(f"export {s3.url}@best published {bucket}")
    loaded = tf.GPT2LMHeadModel.from_pretrained("published")
    assert torch.equal(loaded.get_parameter(SPOILT), weights[8][SPOILT])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("within", ["", "model"])
def test_a_folder_of_distributed_checkpoints_is_a_run(tmp_path, monkeypatch, within):
    import torch.distributed.checkpoint as dcp

    for step, value in {5: 1.0, 10: 3.0, 15: torch.nan, 20: 0.0}.items():
        dcp.save(
            {"model": {"w": torch.full((3,), value)}},
            checkpoint_id=tmp_path / f"step-{step}" / within,
            no_dist=True,
        )
    (tmp_path / "step-20" / within / ".metadata").unlink()
    (tmp_path / "config.json").write_text(json.dumps({}))
    run = pt.open_run(tmp_path)
    assert [(x["step"], x["nonfinite"]) for x in run.log()] == [(5, 0), (10, 0), (15, 1)]
    assert pt.restore(run.average([5, 10]))["model"]["w"].tolist() == [2, 2, 2]
    reading_weights_fails(monkeypatch)
    assert pt.open_run(tmp_path).first_nonfinite() == (15, ["model/w"])
