"""Eight steps with our callbacks. Run as a program, a job is killed after its seventh."""

import os
import signal
import sys
from pathlib import Path

import torch


def _end_at(step, dies):
    if dies and step == 7:
        os.kill(os.getpid(), signal.SIGKILL)


def hugging_face(folder, resume=None, dies=False):
    import transformers as tf

    from pytree_nb.integrations.transformers import MonitorCallback

    class Death(tf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            _end_at(state.global_step, dies)

    torch.manual_seed(0)
    config = tf.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=16, n_positions=8)
    data = [{"input_ids": x, "labels": x} for x in torch.randint(16, (16, 8))]
    settings = {"max_steps": 8, "save_steps": 4, "logging_steps": 1, "max_grad_norm": 99}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    arguments = tf.TrainingArguments(
        folder, report_to="none", use_cpu=True, disable_tqdm=True, **settings
    )
    callbacks = [MonitorCallback(folder / "records", every=2, activations=True), Death()]
    model = tf.GPT2LMHeadModel(config)
    trainer = tf.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
    trainer.train(resume)
    return trainer


def llama(family="Llama", **settings):
    import transformers as tf

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(tf, f"{family}Config")(**sizes, **heads, **settings)
    return tf.AutoModelForCausalLM.from_config(config)


def trained(model, folder, callbacks=(), optimizer=None, **settings):
    """Twelve steps of the Trainer."""
    import transformers as tf

    data = [{"input_ids": x, "labels": x} for x in torch.randint(32, (32, 8))]
    settings = {"max_steps": 12, "per_device_train_batch_size": 2, "save_steps": 99} | settings
    arguments = tf.TrainingArguments(
        folder, report_to="none", use_cpu=True, disable_tqdm=True, **settings
    )
    given = {"callbacks": [*callbacks], "optimizers": (optimizer, None)}
    tf.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:4], **given).train()


def lightning_module():
    import lightning as pl

    from pytree_nb.integrations.lightning import LoadsCheckpoints

    class Net(LoadsCheckpoints, pl.LightningModule):
        def __init__(self, width, dies=False):
            super().__init__()
            self.save_hyperparameters(ignore="dies")
            self.layer, self.dies, self.losses = torch.nn.Linear(3, width), dies, {}

        def training_step(self, batch, _):
            _end_at(self.global_step, self.dies)
            self.log("loss", loss := self.layer(batch).square().mean())
            self.losses[self.global_step + 1] = loss.item()
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    return Net


def lightning(folder, resume=None, dies=False, **options):
    import lightning as pl

    from pytree_nb.integrations.lightning import CheckpointIO, MonitorCallback

    torch.manual_seed(0)
    data = torch.utils.data.DataLoader(torch.randn(16, 3), 2)
    monitor = MonitorCallback(folder / "records", every=2, activations=True)
    trainer = pl.Trainer(
        callbacks=[monitor, pl.pytorch.callbacks.ModelCheckpoint(folder)],
        accumulate_grad_batches=2,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"plugins": [CheckpointIO()], "max_epochs": 2} | options,
    )
    trainer.fit(lightning_module()(5, dies), data, ckpt_path=resume)
    return trainer


if __name__ == "__main__":
    sys.modules["kernels"] = None  # as in conftest.py
    globals()[sys.argv[1]](Path(sys.argv[2]), dies=True)
