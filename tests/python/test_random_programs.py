"""Seeded random epilogues, sizes and schedules."""

import random

import pytest
import torch
from oracle import Formula, Near, assert_all_near, assert_same_bits, wide
from problems import Apply, Linear, transposed
from torch.nn import functional as F

import grouptile as gt

# Each is an expression in both the language and Python, with a slope near 1 at most. `{a}` is an earlier value.
# `{x}` is an input, which is exact, so a kink there falls on the same side everywhere.
STEPS = [
    "{a} + {x}",
    "{x} - {a} / 3",
    "{x} * tanh({a})",
    "{a} * sigmoid({x})",
    "{a} / (1 + {x} ** 2)",
    "sin({a}) * cos({x})",
    "erf({a}) - relu({x})",
    "silu({a}) + abs({x})",
    "gelu({a} - {x})",
    "softplus({a} + {x})",
    "sqrt(1 + {a} ** 2) - {x}",
    "{x} * rsqrt(2 + {a} * {a})",
    "log1p({a} ** 2) + expm1(-abs({x}))",
    "exp(-{a} ** 2) * clamp({x}, -1, 0.5)",
    "(2 + sin({a})) ** tanh({x})",
    "log(2 + cos({a})) - {x}",
    "where({x} > 0.25, {a}, -0.5 * {a} + {x})",
]
FUNCTIONS = vars(F) | vars(torch)
SINGLE = ["", "[row]", "[group]", "[col]", "[group, col]"]
PAIRED = ["[2*col]", "[group, 2*col]"]


def random_formula(rng):
    paired = rng.random() < 0.5
    element = "[row, 2*col]" if paired else "[row, col]"
    targets = SINGLE + PAIRED * paired
    inputs = {f"in{i}": rng.choice([*targets, "[row, col]", element]) for i in range(rng.randint(1, 4))}
    lets, last = {}, "acc"
    for name in [*inputs, rng.choice(["acc", *inputs])]:
        last, lets[f"v{len(lets)}"] = f"v{len(lets)}", rng.choice(STEPS).format(a=last, x=name)
    gated = paired and rng.random() < 0.5
    lines = [f"let {name} = {value}" for name, value in lets.items()]
    lines += [f"let p, q = {last}", "out h[row, col] = p * tanh(q)"] if gated else [f"out h{element} = {last}"]
    others = [rng.choice(list(lets)) for _ in range(rng.randint(0, 2))]
    for index, name in enumerate(others):
        axes = rng.choice([*targets, element])
        lines.append(f"out out{index}{axes} = {'' if axes == element else rng.choice(['sum', 'amax'])}({name})")
    header = ", ".join(name + axes for name, axes in {"acc": element, **inputs}.items())

    def function(acc, **values):
        values["acc"] = acc
        for name, value in lets.items():
            values[name] = eval(value, FUNCTIONS, values)
        h = values[last][0] * values[last][1].tanh() if gated else values[last]
        return h, *(values[name] for name in others)

    text = "\n    ".join([f"epilogue random({header}) {{", *lines]) + "\n}"
    print(text)
    return Formula(gt.Epilogue(text), function)


def random_order(rng):
    loops = rng.sample(["group", "col", "row"], 3)
    if rng.random() < 0.5:
        loops.insert(rng.randint(0, loops.index("row")), f"band {rng.choice([1, 2, 5, 'auto'])}")
    return ", ".join(loops)


def random_schedule(rng):
    lines = [
        f"tile {rng.randrange(32, 209, 16)} x {rng.choice([128, 256])}",
        f"heights {rng.choice(['fitted', 'fixed'])}",
        f"cluster {rng.choice([1, 2])}",
        "stages 2",
        f"order {random_order(rng)}",
        f"mix {rng.choice(['on', 'off'])}",
        f"claim {rng.choice(['static', 'dynamic'])}",
        f"spare {rng.choice([1, 64, 100])}",
        f"reduce {rng.choice(['slots', 'atomic'])}",
    ]
    return "; ".join(line for line in lines if rng.random() < 0.7)


def random_problems(seed, formula, device):
    """Three problems of different sizes that share their types and layouts, and so their kernels."""
    rng = random.Random(seed)
    dtype, block = rng.choice([torch.bfloat16, torch.float16]), rng.choice([None, 1, 32])
    pairs, layout = f"interleave:{block}" if block else "halves", rng.choice([torch.clone, transposed])
    for _ in range(3):
        sizes = [rng.choice([0, rng.randint(1, 40), rng.randint(1, 300)]) for _ in range(rng.randint(1, 6))]
        k, cols = rng.choice([8, 64, 100, 200]), rng.choice([32, 160, 288] if block == 32 else [8, 50, 136, 264])
        problem = Linear(formula, device, sizes, k=k, cols=cols, tail=rng.choice([0, 9]), dtype=dtype, pairs=pairs)
        problem.tensors["w"] = layout(problem.tensors["w"])
        yield problem


@pytest.mark.parametrize("seed", range(20))
def test_the_cpu_reference_agrees_with_pytorch(seed):
    for problem in random_problems(seed, random_formula(random.Random(seed)), "cpu"):
        problem.check()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_the_gpu_agrees_with_the_cpu_reference(seed):
    rng = random.Random(seed)
    formula, schedule = random_formula(rng), random_schedule(rng)
    print(schedule)
    for gpu, cpu in zip(random_problems(seed, formula, "cuda"), random_problems(seed, formula, "cpu"), strict=True):
        # Each lies within one bound of the truth.
        bounds = cpu.expected()
        reference = {
            name: Near(wide(got), 2 * bounds[name].rounded(got.dtype).error) for name, got in cpu.run().items()
        }
        assert_all_near(gpu.run(schedule=schedule), reference)


def small_problem(formula):
    return Apply(formula, "cpu", [2, 0, 1], cols=2, tail=1, dtype=torch.float64, grid=False)


@pytest.mark.parametrize("seed", range(60))
def test_gradients_agree_with_finite_differences(seed):
    problem = small_problem(random_formula(random.Random(seed)))
    leaves = [tensor.requires_grad_() for tensor in problem.tensors.values()]

    def differentiable_outputs(*tensors):
        outputs = problem.call(dict(zip(problem.tensors, tensors, strict=True)))
        return tuple(getattr(outputs, name) for name in problem.seeds) if isinstance(outputs, tuple) else outputs

    assert torch.autograd.gradcheck(differentiable_outputs, leaves, atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("seed", range(60))
def test_printing_and_parsing_change_nothing(seed):
    formula = random_formula(random.Random(seed))
    renamed = gt.Epilogue(str(formula.epilogue).replace("acc", "product"))  # a problem calls its first input `acc`
    for epilogue in [formula.epilogue, renamed.grad()]:
        reread = gt.Epilogue(str(epilogue))
        assert str(reread) == str(epilogue)
        results = [small_problem(Formula(each, None)).run(wanted=()) for each in (reread, epilogue)]
        assert_same_bits(*results)
