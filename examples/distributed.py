"""Trains one model with DDP, FSDP2 or expert parallelism. See docs/distributed.md.

torchrun --standalone --nproc-per-node 2 examples/distributed.py ddp fsdp experts
"""

import argparse
import os
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import grouptile as gt
from expert_parallel import ExpertParallel
from tiny_lm import EXPERTS, FFN, WIDTH, Block, Model, batches

BATCH = 16  # over all ranks
LOCAL = ".local."  # in the name of each parameter that `ExpertParallel` keeps on one rank

swish_glu = gt.Epilogue("""
epilogue swish_glu(acc[row, 2*col], beta[group]) {
    let gate, up = acc
    out h[row, col] = gate * sigmoid(beta * gate) * up
}""")


def experts(groups: int = EXPERTS) -> gt.nn.Experts:
    return gt.nn.Experts(groups, WIDTH, FFN, swish_glu, learnable={"beta": 1.0})


def spread(model: Model, mode: str, device: torch.device) -> nn.Module:
    """Spreads `model` over the ranks, in place, and returns the module to call."""
    rank, world = dist.get_rank(), dist.get_world_size()
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    if mode == "ddp":
        return DistributedDataParallel(model)
    if mode == "fsdp":
        mesh = init_device_mesh(device.type, (world,))
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
    if mode == "experts":
        for block in blocks:
            local = experts(EXPERTS // world).to(device)
            local.load_state_dict({name: w.chunk(world)[rank] for name, w in block.experts.state_dict().items()})
            block.experts = ExpertParallel(local)
    return model


def average_gradients(model: Model) -> None:
    """For expert parallelism. An expert's gradient is already the sum over all ranks' tokens."""
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None
        if LOCAL not in name:
            dist.all_reduce(parameter.grad)
        parameter.grad /= dist.get_world_size()


def whole_weights(model: Model) -> dict[str, Tensor]:
    """The state of the model as one process would hold it. Every rank must call this."""
    weights = {}
    for name, weight in model.state_dict().items():
        if isinstance(weight, DTensor):
            weight = weight.full_tensor()
        elif LOCAL in name:
            parts = [torch.empty_like(weight) for _ in range(dist.get_world_size())]
            dist.all_gather(parts, weight)
            weight = torch.cat(parts)
        weights[name.replace(LOCAL, ".")] = weight.cpu()
    return weights


def train(mode: str, steps: int, device: torch.device) -> dict[str, Tensor]:
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = Model(experts).to(device)
    run = spread(model, mode, device)
    # Adam would hide a gradient of the wrong scale from a comparison of the modes.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for step, batch in enumerate(islice(batches(BATCH, device), steps), 1):
        loss = run(batch.chunk(world)[rank])
        loss.backward()
        if mode == "experts":
            average_gradients(model)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == steps:
            mean = loss.detach() / world
            dist.all_reduce(mean)
            if rank == 0:
                print(f"{mode}: step {step}, loss {mean:.4f}", flush=True)
    return whole_weights(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="+", choices=["ddp", "fsdp", "experts"])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write each mode's final weights to MODE.pt there")
    options = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun")
    if EXPERTS % int(os.environ["WORLD_SIZE"]):
        parser.error(f"the number of ranks must divide {EXPERTS}")

    if options.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        print(f"world size {dist.get_world_size()}, on {device.type} over {dist.get_backend()}", flush=True)
    for mode in options.modes:
        weights = train(mode, options.steps, device)
        if options.save and dist.get_rank() == 0:
            options.save.mkdir(parents=True, exist_ok=True)
            torch.save(weights, options.save / f"{mode}.pt")
    dist.barrier()
    dist.destroy_process_group()
    if device.type == "cpu":
        os._exit(0)  # gloo's threads are still alive, and PyTorch aborts if one frees a tensor while Python shuts down


if __name__ == "__main__":
    main()
