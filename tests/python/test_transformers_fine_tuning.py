"""The code of docs/fine-tuning.md, run beside a tiny checkpoint in a folder with the real one's name."""

import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from test_transformers_quantized import both_methods, dequantized, write
from transformers import Qwen2Tokenizer

from layers import assert_identical

pytestmark = pytest.mark.usefixtures("one_thread")
PAGE = Path(__file__).parents[2] / "docs/fine-tuning.md"
LINE = "The experts learn this line"


@both_methods
def test_the_page_trains_an_adapter_that_loads_again(layout, tmp_path, monkeypatch, capsys):
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL))
    checkpoint = tmp_path / re.search(r'checkpoint = "(.*)"', code)[1]
    write(checkpoint, layout)
    letters = ["<|endoftext|>", "Ġ", *map(chr, range(33, 127))]
    Qwen2Tokenizer({letter: at for at, letter in enumerate(letters)}, []).save_pretrained(checkpoint)
    (tmp_path / "train.txt").write_text(f"{LINE}\n" * 128)
    monkeypatch.chdir(tmp_path)
    exec(code, page := {})
    assert "The experts" in capsys.readouterr().out

    tokens = page["tokenizer"](LINE, return_tensors="pt").input_ids

    @torch.no_grad()
    def loss(model):
        return model.eval()(tokens.to(model.device), labels=tokens.to(model.device)).loss.item()

    def adapters(model):
        return {name: parameter.detach() for name, parameter in model.named_parameters() if "lora_" in name}

    trained, tuned = page["model"], page["tuned"]
    of_experts = [each for name, each in adapters(trained).items() if "experts" in name]
    assert len(of_experts) == 8 and all(each.any() for each in of_experts)
    assert_identical(adapters(tuned), adapters(trained))
    with tuned.disable_adapter():
        before = loss(tuned)
    merged = PeftModel.from_pretrained(
        dequantized(checkpoint, layout), "adapter", torch_device="cpu"
    ).merge_and_unload()
    assert max(loss(tuned), loss(merged)) < 0.8 * before
