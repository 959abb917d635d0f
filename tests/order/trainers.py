"""Run by torchrun as two processes: real trainers, which record the batches that they see."""

import json
import os
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import webdataset_builder

RANK = int(os.environ["RANK"])
# An epoch has five steps of each process, so this one is in the middle of the second.
SAVED_STEP = 7
seen = []


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, cls):
        seen.append(cls.tolist())
        return {"loss": (self.weight * cls).mean(), "cls": cls}


def stream(shuffle=8, **options):
    dataset = webdataset_builder.load(
        "shards/*.tar", split="train", streaming=True, shuffle=shuffle, **options
    )
    return dataset.select_columns("cls").with_format("torch")


def trainer(dataset, dispatches):
    arguments = transformers.TrainingArguments(
        f"trainer-{dispatches}",
        num_train_epochs=2,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        dataloader_num_workers=2,
        save_steps=SAVED_STEP,
        use_cpu=True,
        disable_tqdm=True,
        accelerator_config={"dispatch_batches": dispatches},
    )
    return transformers.Trainer(Model(), arguments, train_dataset=dataset)


def train(dispatches, resumes=False, **options):
    checkpoint = f"trainer-{dispatches}/checkpoint-{SAVED_STEP}" if resumes else None
    trainer(stream(**options), dispatches).train(checkpoint)


def predict(dispatches):
    _, numbers = trainer(None, dispatches).predict(stream(0, batch_size=4)).predictions
    return numbers.tolist()


def with_accelerate(resumes=False):
    config = accelerate.DataLoaderConfiguration(
        dispatch_batches=False, use_stateful_dataloader=True
    )
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    loader = accelerator.prepare(DataLoader(stream(), 4, num_workers=2))
    if resumes:
        loader.load_state_dict(torch.load(f"accelerate-{RANK}.pt", weights_only=False))
    for epoch in range(resumes, 3):
        loader.set_epoch(epoch)
        for batch in loader:
            seen.append(batch["cls"].tolist())
            if len(seen) == SAVED_STEP and not resumes:
                torch.save(loader.state_dict(), f"accelerate-{RANK}.pt")


class Module(lightning.LightningModule):
    def __init__(self, drop_last):
        super().__init__()
        self.model, self.drop_last, self.validated = Model(), drop_last, []

    def setup(self, stage):
        self.ranks = {"rank": self.global_rank, "world_size": self.trainer.world_size}
        self.stream = stream(**self.ranks)

    def train_dataloader(self):
        self.stream.set_epoch(self.current_epoch)
        return StatefulDataLoader(self.stream, 4, num_workers=2, drop_last=self.drop_last)

    def val_dataloader(self):
        return DataLoader(stream(0, **self.ranks), 4, num_workers=2)

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def validation_step(self, batch):
        self.validated += batch["cls"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def with_lightning(resumes=False, drop_last=False):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        f"lightning-{drop_last}", "{step}", every_n_train_steps=SAVED_STEP, save_top_k=-1
    )
    fitter = lightning.Trainer(
        max_epochs=2,
        devices=2,
        strategy="ddp",
        reload_dataloaders_every_n_epochs=1,
        num_sanity_val_steps=0,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
    )
    checkpoint = f"{saver.dirpath}/step={SAVED_STEP}.ckpt" if resumes else None
    fitter.fit(module := Module(drop_last), ckpt_path=checkpoint)
    return module.validated


def refusal(dispatches):
    try:
        train(dispatches, rank=RANK, world_size=2)
    except ValueError as error:
        return str(error)


JOBS = {
    "dispatched": lambda: train(True),
    "dispatched, resumed": lambda: train(True, resumes=True),
    "dispatched, predicted": lambda: predict(True),
    "sharded": lambda: train(False),
    "sharded, resumed": lambda: train(False, resumes=True),
    "sharded, predicted": lambda: predict(False),
    "accelerate": with_accelerate,
    "accelerate, resumed": lambda: with_accelerate(resumes=True),
    "lightning": with_lightning,
    "lightning, resumed": lambda: with_lightning(resumes=True),
    "lightning, whole batches": lambda: with_lightning(drop_last=True),
    "sharded, split twice": lambda: refusal(False),
    "dispatched, split twice": lambda: refusal(True),
}

results = {}
for name, job in JOBS.items():
    results[name] = {"result": job(), "batches": seen.copy()}
    seen.clear()
    torch.distributed.barrier()
Path(f"rank-{RANK}.json").write_text(json.dumps(results))
