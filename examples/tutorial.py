"""Invents an activation, prints its derived backward, and trains with it beside SwiGLU. See docs/tutorial.md."""

import argparse
from itertools import islice

import torch
from matplotlib.figure import Figure

import grouptile as gt
from tiny_lm import EXPERTS, FFN, WIDTH, Model, batches

ripple = gt.Epilogue("""
epilogue ripple(acc[row, 2*col], depth[group]) {
    let gate, up = acc
    out h[row, col] = (silu(gate) + depth * sin(gate)) * up
}""")

SMOOTHING = 20  # steps that a plotted or printed loss is the mean of


def train(
    act: gt.Epilogue, learnable: dict[str, float], steps: int, device: torch.device, precision: str | None
) -> list[float]:
    """Every activation starts from the same weights and sees the same batches."""
    torch.manual_seed(0)
    model = Model(lambda: gt.nn.Experts(EXPERTS, WIDTH, FFN, act, learnable=learnable, precision=precision)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    losses = []
    for batch in islice(batches(16, device), steps):
        loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    smooth: list[float] = torch.stack(losses).unfold(0, SMOOTHING, 1).mean(1).tolist()
    print(f"{act.name}: loss {smooth[0]:.3f} -> {smooth[-1]:.3f}")
    for name, parameter in model.named_parameters():
        if "act_inputs" in name:
            print(f"  {name}:", *(f"{value:.2f}" for value in parameter.tolist()))
    return smooth


def plot(curves: dict[str, list[float]], path: str) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        axes.plot(range(SMOOTHING, SMOOTHING + len(losses)), losses, label=name)
    axes.set(xlabel="step", ylabel=f"nats a byte, mean of {SMOOTHING} steps", title="Training loss")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", default="loss.png", metavar="FILE")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=["fp8_block", "mxfp8", "mxfp4", "nvfp4"], help="of the experts' GEMMs")
    options = parser.parse_args()
    if options.steps < SMOOTHING:
        parser.error(f"--steps must be at least {SMOOTHING}")

    print(ripple.grad())
    where = "the GPU in bf16" if options.device.type == "cuda" else "the CPU in float32"
    print(f"training on {where}" + (f", with the experts in {options.precision}" if options.precision else ""))
    curves = {
        "swiglu": train(gt.swiglu, {}, options.steps, options.device, options.precision),
        "ripple": train(ripple, {"depth": 0.5}, options.steps, options.device, options.precision),
    }
    plot(curves, options.plot)
    print(f"wrote {options.plot}")


if __name__ == "__main__":
    main()
