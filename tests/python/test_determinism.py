"""The three promises of `reduce slots`, and every way to ask for them. The data is off the grid, so order matters."""

from functools import partial

import pytest
import torch
from activations import ACTIVATIONS, PLAIN, SRELU, STATISTICS, SWIGLU
from oracle import assert_same_bits, bits
from problems import Apply, Linear, Mlp

import grouptile as gt

# Several tiles meet on each sum, along rows and along columns.
LARGE = {"sizes": [700, 0, 1301, 33, 1000, 1, 517, 900], "k": 520, "cols": 1032, "grid": False}
MEDIUM = {"sizes": [450, 0, 33, 1, 270], "k": 136, "cols": 264, "grid": False}
SCHEDULES = [
    "tile 32 x 128; stages 8; claim static; order row, col, group",
    "tile 96 x 128; heights fixed; cluster 2; mix on; claim dynamic",
    "tile 208 x 128; heights fitted; stages 2; mix off; order col, group, band 2, row",
    "tile 48 x 256; cluster 1; claim dynamic; order band auto, group, row, col",
    "tile 128 x 256; heights fixed; cluster 2; claim static",
    "tile 208 x 256; heights fitted; stages 2; order group, row, col",
]
REQUESTS = {
    "argument": {"deterministic": True, "schedule": "reduce atomic"},
    "schedule": {"deterministic": False, "schedule": "reduce slots"},
}
SWITCHES = {
    "ours": lambda monkeypatch: monkeypatch.setenv("GROUPTILE_DETERMINISTIC", "1"),
    "transformer_engine": lambda monkeypatch: monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0"),
    "torch": lambda _: torch.use_deterministic_algorithms(True),
}

each_activation = pytest.mark.parametrize("formula", [SWIGLU, SRELU], ids=["swiglu", "srelu"])
each_precision = pytest.mark.parametrize("precision", [None, "fp8_block", "mxfp8"])


def results_that_vary(problem, reduce):
    """Runs 100 steps while a second stream competes for SMs, and names the results whose bits ever change."""
    rival, load = torch.cuda.Stream(), torch.ones(2048, 2048, device="cuda", dtype=torch.bfloat16)
    first = problem.run(schedule=f"reduce {reduce}")
    varies = dict.fromkeys(first, False)
    torch.cuda.synchronize()
    with gt.record() as launches:
        for run in range(100):
            with torch.cuda.stream(rival):
                for _ in range(8):
                    load[: 256 * (1 + run % 8)] @ load
            for name, result in problem.run(schedule=f"reduce {reduce}").items():
                varies[name] = varies[name] | (bits(result) != bits(first[name])).any()
    torch.cuda.synchronize()
    kinds = [launch.kind for launch in launches]
    assert (kinds.count("rows"), kinds.count("wgrad"), kinds.count("apply")) == (400, 200, 100)
    assert [launch.reduce for launch in launches if launch.kind == "rows" and launch.reduce] == [reduce] * 100
    return {name for name, flag in varies.items() if flag}


@pytest.mark.gpu
@each_precision
@each_activation
def test_100_runs_give_the_same_bits(formula, precision):
    assert results_that_vary(Mlp(formula, "cuda", **LARGE, precision=precision), "slots") == set()


@pytest.mark.gpu
@each_activation
def test_100_runs_with_atomics_do_not(formula):
    varying = results_that_vary(Mlp(formula, "cuda", **LARGE), "atomic")
    assert {"prob.grad", "bias1.grad"} <= varying <= {"prob.grad", "bias1.grad", "bias2.grad"}


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES)
@each_precision
@each_activation
def test_the_bits_of_a_step_do_not_depend_on_the_schedule(formula, precision, schedule):
    problem = Mlp(formula, "cuda", **LARGE, precision=precision)
    assert_same_bits(problem.run(schedule=schedule), problem.run())


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_nor_do_the_bits_of_sums_onto_other_axes(schedule):
    epilogue = gt.Epilogue("""
    epilogue sums(acc[row, col]) {
        out whole           = sum(silu(acc))
        out by_group[group] = sum(silu(acc))
        out by_col[col]     = sum(silu(acc))
    }""")
    problem = Linear(PLAIN, "cuda", **LARGE)
    operands = problem.tensors["x"], problem.tensors["w"], problem.offs, epilogue
    assert_same_bits(gt.grouped_linear(*operands, schedule=schedule)._asdict(), gt.grouped_linear(*operands)._asdict())


@pytest.mark.gpu
@pytest.mark.parametrize("sms", [2, 7, 100])
def test_the_bits_do_not_depend_on_the_number_of_sms(sms):
    problem, spare = Mlp(SWIGLU, "cuda", **LARGE), torch.cuda.get_device_properties().multi_processor_count - sms
    assert_same_bits(problem.run(schedule=f"spare {spare}"), problem.run())


@pytest.mark.parametrize("wanted", ["", "x", "w1", "w2", "prob", "bias1", "bias2", "w1 w2"])
def test_the_bits_do_not_depend_on_the_gradients_asked_for(wanted, device):
    problem = Mlp(SWIGLU, device, **MEDIUM)
    assert_same_bits(problem.run(wanted.split()), problem.run())


@pytest.mark.parametrize("wanted", ["acc", "alpha", "gamma"])
def test_nor_do_those_of_apply(wanted, device):
    problem = Apply(ACTIVATIONS["dyt"], device, **MEDIUM)
    assert_same_bits(problem.run([wanted]), problem.run())


def test_the_bits_do_not_depend_on_the_other_outputs(device):
    text = "epilogue f(a[row, col], b[col], c[row, col], d[col]) {{ out h[row, col] = a * b + c * d; {} }}"
    random = torch.Generator().manual_seed(0)
    a, b, c, d = (torch.randn(shape, generator=random).to(device) for shape in [(64, 64), (64,)] * 2)
    alone = gt.apply(gt.Epilogue(text.format(""))(b=b, c=c, d=d), a)
    for product in ["a * b", "c * d"]:
        beside = gt.apply(gt.Epilogue(text.format(f"out kept[row, col] = {product}"))(b=b, c=c, d=d), a)
        assert_same_bits({"h": beside.h}, {"h": alone})


def test_a_value_is_the_same_wherever_it_is_used(device):
    act = gt.Epilogue("""
    epilogue f(acc[row, col], s[row, col], other[row, col]) {
        let y = acc * s
        out kept[row, col] = y
        out root[row, col] = sqrt(relu(y) - y)
        out nothing[row, col] = y - y
        out rest[row, col] = y - other
        out total[row] = sum(y)
    }""")
    a, s = torch.randn(2, 100, 50, generator=torch.Generator().manual_seed(0)).to(device)
    a, s = torch.stack([a, -a], -1).flatten(1), s.repeat_interleave(2, 1)
    result = gt.apply(act(s=s, other=a * s), a)
    assert torch.equal(result.kept, a * s) and not result.root.isnan().any()
    assert not result.nothing.any() and not result.rest.any()
    assert not gt.apply(act(s=s[:, :2], other=a[:, :2]), a[:, :2]).total.any()


def part(group, start, stop):
    return {"row": lambda tensor: tensor[start:stop], "group": lambda tensor: tensor[group : group + 1]}


each_call = pytest.mark.parametrize(
    ("kind", "formula"),
    [
        (Mlp, SWIGLU),
        (Mlp, SRELU),
        (Linear, STATISTICS),
        (Apply, ACTIVATIONS["starrelu"]),
        (partial(Mlp, precision="fp8_block"), SWIGLU),
        (partial(Mlp, precision="mxfp8"), SRELU),
    ],
    ids=["mlp_swiglu", "mlp_srelu", "linear_statistics", "apply_starrelu", "fp8_block_swiglu", "mxfp8_srelu"],
)


@each_call
def test_a_group_alone_has_the_bits_that_it_has_in_a_batch(kind, formula, device):
    problem = kind(formula, device, **MEDIUM)
    batch = problem.run()
    for group, span in enumerate(problem.frame.spans):
        own = part(group, span.start, span.stop)
        assert_same_bits(problem.remade([span.stop - span.start], **own).run(), problem.mapped(batch, **own))


@each_call
def test_a_group_keeps_its_bits_when_the_groups_are_reversed(kind, formula, device):
    problem = kind(formula, device, **MEDIUM, tail=0)
    rows = torch.cat([torch.arange(span.start, span.stop) for span in reversed(problem.frame.spans)]).to(device)
    reverse = {"row": lambda tensor: tensor[rows], "group": lambda tensor: tensor.flip(0)}
    assert_same_bits(problem.remade(MEDIUM["sizes"][::-1], **reverse).run(), problem.mapped(problem.run(), **reverse))


@each_call
def test_rows_alone_have_the_bits_that_they_have_in_a_batch(kind, formula, device):
    problem = kind(formula, device, **MEDIUM)
    batch = problem.run()
    for group, start, stop in [(0, 0, 1), (0, 211, 212), (0, 13, 300), (4, 753, 754)]:
        own = part(group, start, stop)
        alone = problem.remade([stop - start], **own).run()
        rows = {name: result for name, result in alone.items() if problem.along(name) == "row"}
        assert_same_bits(rows, problem.mapped(batch, **own))


def ways(action):
    """How the kernels that `action` launches reduce, and its result."""
    with gt.record() as launches:
        result = action()
    return {launch.reduce for launch in launches} - {None}, result


def ways_of_a_step(**options):
    """`statistics` reduces on the way forward, and the gradients of `prob` and the biases on the way back."""
    problem = Mlp(STATISTICS, "cuda")
    forward, state = ways(lambda: problem.forward(**options))
    return forward, ways(lambda: problem.backward(*state))[0]


@pytest.mark.gpu
def test_slots_are_the_default():
    assert ways_of_a_step() == ({"slots"}, {"slots"})


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"deterministic": False}, {"schedule": "reduce atomic"}], ids=str)
def test_atomics_when_asked_for(options):
    assert ways_of_a_step(**options) == ({"atomic"}, {"atomic"})


@pytest.mark.gpu
@pytest.mark.parametrize("source", [*REQUESTS, *SWITCHES])
def test_nothing_cancels_a_request(source, monkeypatch):
    monkeypatch.setenv("GROUPTILE_DETERMINISTIC", "0")
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "1")
    if source in SWITCHES:
        SWITCHES[source](monkeypatch)
    options = REQUESTS.get(source, {"deterministic": False, "schedule": "reduce atomic"})
    assert ways_of_a_step(**options) == ({"slots"}, {"slots"})


@pytest.mark.gpu
def test_nothing_cancels_a_request_in_the_epilogues_file():
    epilogue = gt.Epilogue("epilogue f(acc[row, col]) { out s[row] = sum(acc) }\nschedule f { reduce slots }")
    c = torch.ones(8, 8, device="cuda")
    assert ways(lambda: gt.apply(epilogue, c, deterministic=False, schedule="reduce atomic"))[0] == {"slots"}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Mlp, Linear, Apply])
@pytest.mark.parametrize("source", SWITCHES)
def test_a_request_made_after_the_forward_reaches_the_backward(source, kind, monkeypatch):
    problem = kind(SWIGLU, "cuda")
    assert ways(lambda: problem.run(deterministic=False))[0] == {"atomic"}
    state = problem.forward(deterministic=False)
    SWITCHES[source](monkeypatch)
    assert ways(lambda: problem.backward(*state))[0] == {"slots"}
