"""Races grouptile against transformers' `grouped_mm` experts: in one layer, in `generate`, and in a training step."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, OlmoeConfig
from transformers.models.olmoe.modeling_olmoe import OlmoeExperts

import measures
from problem import Forward, Problem, difference, peak_mib
from workloads import NAMED, Contestant, Workload, race

LAYERS, PROMPT_TOKENS, NEW_TOKENS, TRAINING_TOKENS = 8, 16, 24, 512


def configuration(load: Workload, **options: Any) -> OlmoeConfig:
    """OLMoE with the workload's experts. Qwen's differ from OLMoE's only in their sizes."""
    sizes = {"num_experts": load.experts, "hidden_size": load.hidden, "intermediate_size": load.ffn}
    options |= sizes
    return OlmoeConfig(num_experts_per_tok=load.top, **options)


def saved_mib(problem: Problem, forward: Forward) -> float:
    """What autograd holds for the backward pass, the layer's input included and its weights left out."""
    saved: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: problem.dy):
        forward(problem.tokens, problem.ids, problem.weights)
    weights = {problem.w1.data_ptr(), problem.w2.data_ptr()}
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights) / 2**20


def layer() -> None:
    """One layer's forward and backward pass with its routing, eager and under `torch.compile`."""
    for load in (NAMED["olmoe"], NAMED["qwen3-30b"]):
        problem = Problem(load)
        with torch.device("meta"):
            theirs = OlmoeExperts(configuration(load, experts_implementation="grouped_mm"))
        theirs.gate_up_proj, theirs.down_proj = problem.w1, problem.w2
        entries: dict[str, Forward] = {"grouped_mm": theirs, "grouptile": problem.ours}
        entries |= {f"{name}, compiled": torch.compile(call, dynamic=False) for name, call in entries.items()}
        steps = {name: problem.step(forward) for name, forward in entries.items()}
        ms, saved = race(steps), {name: saved_mib(problem, forward) for name, forward in entries.items()}
        for name, step in steps.items():
            print(
                f"{load.name:11}{name:22}{ms[name]:6.2f} ms {ms['grouped_mm'] / ms[name]:5.2f}x"
                f"  saved {saved[name]:5.0f} MiB ({saved[name] / saved['grouped_mm']:4.0%})"
                f"  peak {peak_mib(step):5.0f} MiB  difference {difference(step(), steps['grouped_mm']()):.1%}",
                flush=True,
            )


@functools.cache
def olmoe(implementation: str, device: str = "cuda") -> Any:
    """The first layers of OLMoE, with the same random weights for each implementation."""
    torch.manual_seed(0)
    config = configuration(NAMED["olmoe"], num_hidden_layers=LAYERS)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config, dtype=torch.bfloat16, experts_implementation=implementation
        )


def random_text(model: Any, tokens: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (1, tokens), generator=generator).to(model.device)


def report(measure: str, ms: dict[str, float]) -> None:
    times = ", ".join(f"{name} {time:.1f} ms" for name, time in ms.items())
    print(f"{measure}, {LAYERS} OLMoE layers: {times}: {ms['grouped_mm'] / ms['grouptile']:.2f}x", flush=True)


def generate() -> None:
    """After the prompt, transformers itself replaces `grouped_mm` with `batched_mm`, which decodes faster."""

    def contestant(model: Any) -> Contestant:
        prompt = random_text(model.eval(), PROMPT_TOKENS)
        options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
        return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)

    ms = race({name: contestant(olmoe(name)) for name in ("grouped_mm", "grouptile")}, 15000)
    report(f"eager generate of {NEW_TOKENS} tokens", ms)


def train() -> None:
    """The forward and backward pass of the loss, with no optimiser."""

    def contestant(model: Any) -> Contestant:
        text = random_text(model.train(), TRAINING_TOKENS)

        def step() -> None:
            model(text, labels=text, use_cache=False).loss.backward()
            model.zero_grad()
            torch.cuda.synchronize()  # or this step's last kernels would hide the next contestant's host time

        return step

    ms = race({name: contestant(olmoe(name)) for name in ("grouped_mm", "grouptile")}, 6000)
    report(f"a training step on {TRAINING_TOKENS} tokens", ms)


if __name__ == "__main__":
    measures.run(__doc__, layer, generate, train)
