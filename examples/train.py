"""Trains a small image classifier on tar shards, and resumes on any number of GPUs.

    python examples/train.py "shards/train-{000..003}.tar"
    torchrun --nproc-per-node 2 examples/train.py "shards/train-{000..003}.tar"

Each sample needs an image and a `.cls`. Needs torch and torchdata.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import webdataset_builder


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shards", help="a path or URL, with wildcards or braces")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    return parser.parse_args()


def classifier(classes):
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, classes),
    )


def save(path, checkpoint, loader):
    """One file for all ranks, replaced at once: a kill never leaves them at different steps."""
    loaders = [loader.state_dict()]
    if dist.is_initialized():
        loaders *= dist.get_world_size()
        dist.all_gather_object(loaders, loaders[0])
        if dist.get_rank():
            return
    torch.save({**checkpoint, "loaders": loaders}, path.with_suffix(".partial"))
    path.with_suffix(".partial").replace(path)


def main():
    arguments = parse_arguments()
    rank, world_size = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    checkpoint = torch.load(arguments.checkpoint) if arguments.checkpoint.exists() else {}
    dataset = webdataset_builder.load(
        arguments.shards,
        split="train",
        streaming=True,
        columns={"image": "jpg;jpeg;png;webp", "label": "cls"},
        shuffle=10_000,
        seed=0,
        rank=rank,
        world_size=world_size,
        batch_size=arguments.batch_size,
        resume=checkpoint.get("loaders"),
    )
    crops = webdataset_builder.Image("RGB", size=32, crop="random", flip=True)
    dataset = dataset.cast_column("image", crops).with_format("torch")
    loader = StatefulDataLoader(dataset, arguments.batch_size, num_workers=arguments.workers)

    torch.manual_seed(0)
    model = network = classifier(arguments.classes)
    optimizer = torch.optim.Adam(network.parameters())
    first_epoch = step = 0
    if checkpoint:
        network.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        first_epoch, step = checkpoint["epoch"], checkpoint["step"]
    if world_size > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(network)

    def save_for(epoch):
        weights = {"model": network.state_dict(), "optimizer": optimizer.state_dict()}
        save(arguments.checkpoint, {**weights, "epoch": epoch, "step": step}, loader)

    for epoch in range(first_epoch, arguments.epochs):
        dataset.set_epoch(epoch)  # `resume` holds for the epoch of its states only.
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"] / 255), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            report = f"rank {rank} epoch {epoch} step {step} from {batch['__key__'][0]}"
            print(f"{report} loss {loss.item():.4f}\n", end="", flush=True)
            if step % arguments.save_every == 0:
                save_for(epoch)
        save_for(epoch + 1)
    if world_size > 1:
        # If the wrapper outlives the group, torch can deadlock as it stops gloo's threads.
        del model
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
