"""SonicMoE 0.1.2.post1 on quack 0.6.5, by its path for a fixed top-k and in its own weight layout."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from problem import Forward, Problem, Step
from workloads import race

from .peer import CASES, DECODING, TRAINING, Peer, restrict, toy

Config = tuple[int, int, bool, int, int]  # tile_m, tile_n, pingpong, cluster_m, cluster_n
Gemm = Callable[[Config], Any]

# The candidates, by the job that compiles them. Those for training are from quack's own search.
TILES = [(128, 256, False), (128, 192, True), (256, 192, False), (128, 128, True), (256, 128, False), (192, 128, True)]
TRAINING_JOBS: dict[str, list[Config]] = {
    **{f"{m}x{n}": [(m, n, pingpong, 2, 1)] for m, n, pingpong in TILES},
    "clusters-along-n": [(*tile, 1, 2) for tile in TILES[:3]],
}
DECODING_JOBS: dict[str, list[Config]] = {
    "decoding-128": [(128, 128, True, 2, 1), (128, 128, True, 1, 1)],
    "decoding-64": [(64, 128, True, 1, 1), (64, 64, True, 1, 1)],
}
CONFIGS = list(dict.fromkeys(itertools.chain(*TRAINING_JOBS.values(), *DECODING_JOBS.values())))

# The combine's candidates, as BLOCK_H, BLOCK_K and warps. Sonic leaves out those that exceed the hidden size or top-k.
COMBINES = {
    (4096, 1, 8),
    (4096, 2, 8),
    (2048, 1, 4),
    (2048, 2, 4),
    (2048, 4, 8),
    (2048, 8, 8),
    (1024, 4, 4),
    (1024, 8, 8),
}


class Sonic(Peer):
    cases = list(CASES)

    def __init__(self, folder: Path) -> None:
        from quack import gemm_interface as quack
        from quack.gemm_config import GemmConfig
        from sonicmoe import enums, functional
        from sonicmoe.functional import backward, forward, reduction_over_k_gather

        super().__init__(folder)
        names = ("tile_m", "tile_n", "pingpong", "cluster_m", "cluster_n")
        configs = {config: GemmConfig(**dict(zip(names, config)), is_dynamic_persistent=False) for config in CONFIGS}
        self.api, self.swiglu = functional, enums.ActivationType.SWIGLU
        self.combine = reduction_over_k_gather.token_gather_sum_kernel
        self.combines = [
            c for c in self.combine.configs if (c.kwargs["BLOCK_H"], c.kwargs["BLOCK_K"], c.num_warps) in COMBINES
        ]
        self.choices: dict[str, Config] = {}
        self.compiling: list[Config] = []
        self.retune()

        # Sonic lets quack search some twenty configurations for each GEMM, all compiled by one process. We pin them.
        def plain(role: str) -> Callable[..., Any]:
            def call(a: Tensor, b: Tensor, out: Tensor, **options: Any) -> Any:
                name = role if "cu_seqlens_m" in options else "dw2" if out.stride(-1) == 1 else "dw1"
                return self.launch(
                    name, lambda c: quack.gemm_tuned.fn(a, b, out, config=configs[c], **options), options
                )

            return call

        def fused(role: str, gemm: Callable[..., Any]) -> Callable[..., Any]:
            def call(a: Tensor, b: Tensor, **options: Any) -> Any:
                name = role if options.get("store_preact", True) else "fc1-inference"
                return self.launch(name, lambda c: gemm(a, b, config=configs[c], tuned=False, **options), options)

            return call

        forward.gemm, forward.gemm_gated = plain("fc2"), fused("fc1", quack.gemm_gated)
        backward.gemm, backward.gemm_dgated = plain("dx"), fused("dact", quack.gemm_dgated)

    @classmethod
    def jobs(cls, cases: Sequence[str]) -> list[str]:
        """The GEMMs serve every size, but routing and the combine are compiled for each workload."""
        trained = [case for case in cases if case in TRAINING]
        decodes = any(case in DECODING for case in cases)
        sizes = {(TRAINING[case].hidden, TRAINING[case].top): case for case in trained}
        return [*(TRAINING_JOBS if trained else []), *(DECODING_JOBS if decodes else []), *sizes.values()]

    def compile(self, job: str) -> None:
        if job in TRAINING:
            self.training(Problem(replace(TRAINING[job], ffn=64)))()
            return
        restrict(self.combine, self.combines[:1])
        problem, self.compiling = toy(TRAINING["qwen3-30b"]), (TRAINING_JOBS | DECODING_JOBS)[job]
        if job in TRAINING_JOBS:
            self.training(problem)()
        else:
            with torch.no_grad():
                self.layer(problem.tokens, problem.ids.int(), problem.weights.float(), *self.weights(problem), True)

    def launch(self, role: str, gemm: Gemm, options: dict[str, Any]) -> Any:
        """Runs one of the layer's GEMMs in its fastest configuration, or only compiles it while the jobs run."""
        if self.compiled:
            if role not in self.choices:
                ms = race({str(config): functools.partial(gemm, config) for config in self.marked(role)}, 200)
                self.choices[role] = min(self.marked(role), key=lambda config: ms[str(config)])
            return gemm(self.choices[role])
        for config in self.compiling:
            if config[4] == 1 or options.get("A_idx") is None:  # a gather allows no cluster along n
                try:
                    gemm(config)
                    torch.cuda.synchronize()
                    self.mark(role, config).touch()
                except Exception as error:
                    print(f"quack cannot run {role} with {config}: {str(error)[:150]}", flush=True)
        return (None, None, torch.zeros_like(options["colvec_scale"])) if role == "dact" else None

    def mark(self, role: str, config: Config) -> Path:
        return self.folder / f"sonic-{role}-{CONFIGS.index(config)}"

    def marked(self, role: str) -> list[Config]:
        if configs := [config for config in CONFIGS if self.mark(role, config).exists()]:
            return configs
        raise RuntimeError(f"no configuration of SonicMoE's {role} was compiled")

    def retune(self) -> None:
        restrict(self.combine, self.combines)

    def weights(self, problem: Problem) -> tuple[Tensor, Tensor]:
        w1 = problem.w1.detach().unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)  # gate and up rows alternate
        return w1.permute(1, 2, 0).requires_grad_(), problem.w2.detach().permute(1, 2, 0).requires_grad_()

    def layer(self, x: Tensor, ids: Tensor, scores: Tensor, w1: Tensor, w2: Tensor, inference: bool) -> Tensor:
        """What `moe_TC_softmax_topk_layer` does after its router. The public entry for given ids is a slower one."""
        (count, top), experts = ids.shape, w1.shape[-1]
        sizes, offsets, *order = (ids.new_empty(n) for n in (experts, experts + 1, *[count * top] * 3))
        self.api.TC_topk_router_metadata_triton(ids, experts, sizes, offsets, *order)
        shared = (*order, None, False, self.swiglu)
        a, h = self.api._UpProjection.apply(x, w1, None, offsets, count * top, top, *shared, inference, False)
        y: Tensor = self.api._DownProjection.apply(a, h, w2, None, scores, offsets, count, top, *shared)
        return y

    def training(self, problem: Problem) -> Step:
        x, ids, scores = problem.tokens, problem.ids.int(), problem.weights.detach().float().requires_grad_()
        w1, w2 = self.weights(problem)
        choices: dict[str, Config] = {}

        def step() -> Sequence[Tensor]:
            self.choices = choices
            return problem.backward(self.layer(x, ids, scores, w1, w2, False), (x, scores, w1, w2))

        return step

    def comparable(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        *rest, dw1, dw2 = results
        return *rest, dw1.permute(2, 0, 1).unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2), dw2.permute(2, 0, 1)

    def settings(self) -> dict[str, str]:
        return {role: f"{config} of {len(self.marked(role))}" for role, config in self.choices.items()}

    def decoding(self, problem: Problem) -> dict[str, dict[str, Forward]]:
        w1, w2 = self.weights(problem)

        def candidate(fc1: Config, fc2: Config) -> Forward:
            def forward(x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
                self.choices = {"fc1-inference": fc1, "fc2": fc2}
                return self.layer(x, ids, scores, w1, w2, True)

            return forward

        if not self.compiled:
            return {"sonic": {"": candidate(CONFIGS[0], CONFIGS[0])}}
        firsts = self.marked("fc1-inference")
        pairs = itertools.product(firsts, [config for config in self.marked("fc2") if config in firsts])
        return {"sonic": {f"{fc1} {fc2}": candidate(fc1, fc2) for fc1, fc2 in pairs}}
