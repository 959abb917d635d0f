"""Run by torchrun as two processes: real trainers, which record the batches that they see."""

import json
import os
import warnings
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from torch.utils.data import DataLoader

import webdataset_builder

RANK = int(os.environ["RANK"])
seen = []


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, cls):
        seen.append(cls.tolist())
        return {"loss": (self.weight * cls).mean()}


def stream(folder, **options):
    dataset = webdataset_builder.load(
        f"{folder}/*.tar", split="train", streaming=True, shuffle=8, **options
    )
    return dataset.select_columns("cls").with_format("torch")


def with_trainer(name, dataset, dispatch=None, checkpoint=None, epochs=2):
    arguments = transformers.TrainingArguments(
        name,
        num_train_epochs=epochs,
        per_device_train_batch_size=4,
        dataloader_num_workers=2,
        save_steps=6,
        use_cpu=True,
        disable_tqdm=True,
        accelerator_config={"dispatch_batches": dispatch},
    )
    transformers.Trainer(Model(), arguments, train_dataset=dataset).train(checkpoint)


def with_accelerate(dataset):
    accelerator = accelerate.Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(dataset, 4, num_workers=2))
    for _ in range(2):
        seen.extend(batch["cls"].tolist() for batch in loader)


class Module(lightning.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.model, self.folder = Model(), folder

    def train_dataloader(self):
        dataset = stream(self.folder, rank=self.global_rank, world_size=self.trainer.world_size)
        dataset.set_epoch(self.current_epoch)
        return DataLoader(dataset, 4, num_workers=2)

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def with_lightning(folder):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        max_epochs=2, devices=2, strategy="ddp", reload_dataloaders_every_n_epochs=1, **quiet
    )
    trainer.fit(Module(folder))


ranked = {"rank": RANK, "world_size": 2}
JOBS = {
    "dispatched": lambda: with_trainer("a", stream("even")),
    "dispatched, resumed": lambda: with_trainer("a", stream("even"), None, "a/checkpoint-6"),
    "sharded": lambda: with_trainer("b", stream("even"), False),
    "sharded, resumed": lambda: with_trainer("b", stream("even"), False, "b/checkpoint-6"),
    "uneven": lambda: with_trainer("c", stream("uneven"), False),
    "uneven, resumed": lambda: with_trainer("c", stream("uneven"), False, "c/checkpoint-6"),
    "dispatched, ranked": lambda: with_trainer("d", stream("even", **ranked), epochs=1),
    "sharded, ranked": lambda: with_trainer("e", stream("even", **ranked), False, epochs=1),
    "accelerate": lambda: with_accelerate(stream("even")),
    "lightning": lambda: with_lightning("even"),
}

results = {}
for name, job in JOBS.items():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        job()
    is_warned = any("Remove `rank` and `world_size`" in str(each.message) for each in caught)
    results[name] = {"batches": seen.copy(), "is_warned": is_warned}
    seen.clear()
    torch.distributed.barrier()
Path(f"rank-{RANK}.json").write_text(json.dumps(results))
