import os

import card
import pytest
import torch


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an sm_90, sm_100 or sm_103 card, and is skipped without one")
    config.addinivalue_line("markers", "hopper: of those it needs sm_90, and not the emulator of Blackwell")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    has_gpu = card.arch() in card.HOPPER + card.BLACKWELL
    has_hopper = card.arch() in card.HOPPER and card.backend() != "blackwell"
    for item in items:
        if item.get_closest_marker("hopper") and not has_hopper:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))
        elif item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs an sm_90, sm_100 or sm_103 GPU"))


@pytest.fixture(autouse=True)
def no_warning_about_the_default_back_end(request, monkeypatch):
    if request.node.get_closest_marker("gpu") and card.arch() in card.BLACKWELL:
        monkeypatch.setenv("GROUPTILE_BACKEND", card.backend())


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def one_thread():
    """On small tensors, PyTorch's threads spend far longer waiting for each other than working."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def no_standing_request_for_determinism(monkeypatch):
    monkeypatch.delenv("GROUPTILE_DETERMINISTIC", raising=False)
    monkeypatch.delenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", raising=False)
    yield
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)
