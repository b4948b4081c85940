"""Plugs grouptile into transformers and PEFT when they are imported, which takes seconds and is not ours to do."""

from __future__ import annotations

import wrapt


def install() -> None:
    wrapt.register_post_import_hook("grouptile.transformers._hooks:register", "transformers.integrations.moe")
    wrapt.register_post_import_hook(
        "grouptile.transformers._hooks:register_fp8", "transformers.integrations.finegrained_fp8"
    )
    wrapt.register_post_import_hook("grouptile.transformers._hooks:extend_models", "transformers.modeling_utils")
    wrapt.register_post_import_hook("grouptile.transformers._hooks:extend_fusions", "transformers.fusion_mapping")
    wrapt.register_post_import_hook("grouptile.transformers._peft:extend_wrappers", "peft.tuners.lora.layer")
    wrapt.register_post_import_hook("grouptile.transformers._peft:extend_tuners", "peft.tuners.tuners_utils")
