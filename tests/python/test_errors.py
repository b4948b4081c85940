"""Each mistake ends in an error that names the argument and what came."""

import re
from contextlib import contextmanager

import pytest
import torch
from activations import PLAIN, SWIGLU, TWO_EPILOGUES, example
from problems import Linear, Mlp

import grouptile as gt

# 50 rows in 3 groups, k = 24, n = 80.
SHAPE = {"sizes": [20, 0, 30], "k": 24, "cols": 40, "tail": 0}

# The argument, what is done to it, the error, and what else the message must hold.
MISTAKES = {
    "x_with_three_dimensions": ("x", lambda x: x[None], ValueError, "50"),
    "x_of_integers": ("x", lambda x: x.int(), TypeError, "i32|int32"),
    "x_as_a_list": ("x", lambda x: x.tolist(), TypeError, "list"),
    "w1_with_two_dimensions": ("w1", lambda w: w[0], ValueError, "80"),
    "w1_with_another_k": ("w1", lambda w: w[..., :16], ValueError, "16"),
    "w1_of_another_type": ("w1", lambda w: w.half(), TypeError, "f16|float16"),
    "w2_with_another_k": ("w2", lambda w: w[..., :32], ValueError, "32"),
    "w2_with_fewer_groups": ("w2", lambda w: w[:2], ValueError, "2"),
    "prob_too_short": ("prob", lambda prob: prob[:49], ValueError, "49"),
    "prob_as_a_column": ("prob", lambda prob: prob[:, None], ValueError, "50"),
    "bias1_for_one_half": ("bias1", lambda bias: bias[:, :40], ValueError, "40"),
    "bias2_without_groups": ("bias2", lambda bias: bias[0], ValueError, "24"),
}
LINEAR_MISTAKES = {
    name.replace("1", ""): (argument.replace("1", ""), *rest)
    for name, (argument, *rest) in MISTAKES.items()
    if not argument.endswith("2")
} | {"prob_as_text": ("prob", lambda _: "high", TypeError, "str")}
BAD_OFFSETS = {
    "sizes_for_ends": [20, 0, 30],
    "negative": [-1, 20, 50],
    "past_the_rows": [20, 20, 51],
    "far_past_the_rows": [20, 2**31 - 1, 2**31 - 1],
}


@contextmanager
def refused(error, *words):
    with pytest.raises(error) as caught:
        yield
    for word in words:
        assert re.search(rf"(?<!\w)({word})(?!\w)", str(caught.value)), f"no `{word}` in: {caught.value}"


def assert_refused(problem, argument, change, error, detail):
    problem.tensors[argument] = change(problem.tensors[argument])
    with refused(error, argument, detail):
        problem.run(wanted=())


@pytest.mark.parametrize("mistake", LINEAR_MISTAKES)
def test_wrong_tensors_for_grouped_linear(mistake, device):
    assert_refused(Linear(SWIGLU, device, **SHAPE), *LINEAR_MISTAKES[mistake])


@pytest.mark.parametrize("mistake", MISTAKES)
def test_wrong_tensors_for_expert_mlp(mistake, device):
    assert_refused(Mlp(SWIGLU, device, **SHAPE), *MISTAKES[mistake])


@pytest.mark.gpu
@pytest.mark.parametrize("argument", ["w", "bias", "prob"])
def test_a_tensor_on_another_device(argument):
    assert_refused(Linear(SWIGLU, "cuda", **SHAPE), argument, torch.Tensor.cpu, ValueError, "cpu|CPU")


@pytest.mark.gpu
def test_float32_operands_on_the_gpu():
    with refused(TypeError, "x", "f32|float32"):
        Linear(PLAIN, "cuda", **SHAPE, dtype=torch.float32).run()


@pytest.mark.parametrize(
    ("change", "error", "detail"),
    [
        (lambda offs: torch.cat([offs[:1] * 0, offs]), ValueError, "4"),
        (lambda offs: offs[None], ValueError, "3"),
        (lambda offs: offs.float(), TypeError, "f32|float32"),
    ],
    ids=["one_too_many", "two_dimensions", "floats"],
)
def test_offsets_of_the_wrong_form(change, error, detail, device):
    problem = Linear(PLAIN, device, **SHAPE)
    problem.offs = change(problem.offs)
    with refused(error, "offs", detail):
        problem.run()


@pytest.mark.parametrize("bad", BAD_OFFSETS)
def test_bad_offsets_on_the_cpu_are_refused_at_once(bad, device):
    problem = Linear(PLAIN, device, **SHAPE)
    problem.offs = torch.tensor(BAD_OFFSETS[bad], dtype=torch.int32)
    with refused(ValueError, "offs"):
        problem.run(wanted=())


@pytest.mark.gpu
@pytest.mark.parametrize("reporter", ["synchronize", "the_next_call"])
@pytest.mark.parametrize("kind", ["rows", "wgrad", "apply"])
@pytest.mark.parametrize("bad", BAD_OFFSETS)
def test_bad_offsets_on_the_gpu_are_reported_once(bad, kind, reporter):
    problem = Linear(PLAIN, "cuda", **SHAPE)
    x, w, dy = problem.tensors["x"], problem.tensors["w"], problem.seeds["y"]
    offs = torch.tensor(BAD_OFFSETS[bad], dtype=torch.int32, device="cuda")
    calls = {
        "rows": lambda: gt.grouped_linear(x, w, offs),
        "wgrad": lambda: gt.grouped_wgrad(dy, x, offs),
        "apply": lambda: gt.apply(gt.relu, dy, offs),
    }
    calls[kind]()
    torch.cuda.synchronize()
    with refused(ValueError, "offs"):
        gt.synchronize() if reporter == "synchronize" else problem.run()
    problem.check()
    gt.synchronize()


@pytest.mark.gpu
def test_int64_offsets_do_not_wrap_round():
    problem = Linear(PLAIN, "cuda", **SHAPE)
    problem.offs = problem.offs.long() + 2**32
    with refused(ValueError, "offs"):
        problem.run(wanted=())
        gt.synchronize()


def test_mistakes_in_text_have_a_line_a_caret_and_a_fix():
    with pytest.raises(ValueError, match=r"(?s)unknown function `sigmod`.*2 \|.*\^.*did you mean `sigmoid`\?"):
        gt.Epilogue("epilogue f(acc[row, col]) {\n    out h[row, col] = sigmod(acc)\n}")


def test_a_file_with_three_mistakes_reports_three(tmp_path):
    path = tmp_path / "wrong.gt"
    path.write_text("epilogue f(acc[row, col], idle) {\n  out h[row, col] = ac\n  out s[row] = h\n}\n")
    with pytest.raises(ValueError, match=r"(?s)wrong\.gt:1:.*wrong\.gt:2:.*wrong\.gt:3:"):
        gt.Epilogue.load(path)


def test_a_missing_file(tmp_path):
    with refused(OSError, r"absent\.gt"):
        gt.Epilogue.load(tmp_path / "absent.gt")


@pytest.mark.parametrize("name", [None, "polynrom"])
def test_a_file_with_several_epilogues_needs_the_name_of_one(name):
    with refused(ValueError, "polynorm"):
        gt.Epilogue.load(TWO_EPILOGUES, name=name)


def test_an_unknown_input():
    with refused(ValueError, "bais", "bias"):
        gt.apply(gt.relu(bais=torch.ones(1, 8)), torch.ones(2, 8))


def test_a_missing_input():
    with refused(ValueError, "shift"):
        gt.apply(example("starrelu")(scale=torch.ones(1)), torch.ones(2, 8), gt.offsets([2]))


def test_several_numbers_for_an_input_without_axes():
    with refused(ValueError, "alpha", "2"):
        gt.apply(example("elu")(alpha=torch.ones(2)), torch.ones(2, 8))


def test_an_activation_that_is_not_an_epilogue():
    with refused(TypeError, "act"):
        gt.apply("relu", torch.ones(2, 8))


def test_prob_given_twice():
    problem = Mlp(SWIGLU, "cpu", **SHAPE)
    x, w1, w2, prob = (problem.tensors[name] for name in ["x", "w1", "w2", "prob"])
    with refused(ValueError, "prob"):
        gt.expert_mlp(x, w1, w2, problem.offs, gt.swiglu(prob=prob), prob=prob)


@pytest.mark.parametrize(
    ("width", "pairs", "word"),
    [(81, "halves", "81"), (80, "interleave:32", "32"), (80, "interleave:0", "0"), (80, "zipped", "zipped")],
)
def test_pairs_that_do_not_fit(width, pairs, word, device):
    with refused(ValueError, word):
        gt.apply(gt.swiglu, torch.ones(2, width, device=device), pairs=pairs)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"accumulate": True}, ValueError, ["out"]),
        ({"out": torch.zeros(3, 24, 40)}, ValueError, ["out", "24", "40"]),
        ({"out": torch.zeros(3, 40, 24, dtype=torch.int32)}, TypeError, ["out", "i32|int32"]),
        ({"dtype": torch.int32}, TypeError, ["dtype", "i32|int32"]),
    ],
    ids=["accumulate_without_out", "out_transposed", "out_of_integers", "integer_dtype"],
)
def test_wrong_options_for_grouped_wgrad(options, error, words):
    problem = Linear(PLAIN, "cpu", **SHAPE)
    with refused(error, *words):
        gt.grouped_wgrad(problem.seeds["y"], problem.tensors["x"], problem.offs, **options)


def test_dy_and_x_with_different_rows(device):
    problem = Linear(PLAIN, device, **SHAPE)
    with refused(ValueError, "dy|x", "49", "50"):
        gt.grouped_wgrad(problem.seeds["y"][:49], problem.tensors["x"], problem.offs)


@pytest.mark.parametrize(
    ("schedule", "word"),
    [("tiel 64 x 128", "tile"), ("order group, col", "row"), ("schedule other { mix on }", "other"), ("stages 9", "9")],
)
def test_a_wrong_schedule(schedule, word, device):
    with refused(ValueError, word):
        Linear(SWIGLU, device, **SHAPE).run(schedule=schedule)


@pytest.mark.gpu
@pytest.mark.parametrize(("schedule", "word"), [("tile 208 x 256; stages 8", "stages"), ("tile 64 x 100", "100")])
def test_a_schedule_that_the_card_cannot_hold(schedule, word):
    with refused(ValueError, word):
        Linear(SWIGLU, "cuda", **SHAPE).run(schedule=schedule)


def test_an_unreadable_request_for_determinism(monkeypatch, device):
    monkeypatch.setenv("GROUPTILE_DETERMINISTIC", "maybe")
    with refused(ValueError, "GROUPTILE_DETERMINISTIC", "maybe"):
        Linear(SWIGLU, device, **SHAPE).run()


def test_other_kinds_of_differentiation_are_refused_by_name(device):
    x, w = torch.ones(4, 8, device=device).bfloat16(), torch.ones(1, 8, 8, device=device).bfloat16()
    offs = gt.offsets([4], device)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        gt.grouped_linear(torch.autograd.forward_ad.make_dual(x, x), w, offs)
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.vmap(lambda x: gt.grouped_linear(x, w, offs))(x[None])


def test_an_error_in_prob_names_no_internal_input():
    x, w1, w2 = torch.ones(4, 8), torch.ones(1, 16, 8), torch.ones(1, 8, 8)
    with pytest.raises(ValueError, match=r"`prob` has shape \[4, 1\]; expected \[4\], for `prob\[row\]`"):
        gt.expert_mlp(x, w1, w2, gt.offsets([4]), gt.swiglu, prob=torch.ones(4, 1))


def test_a_width_that_no_card_can_build_is_refused_without_one():
    with pytest.raises(ValueError, match="a tile cannot have 7 columns"):
        gt.apply(gt.relu, torch.ones(1, 1), schedule="tile 64 x 7")
