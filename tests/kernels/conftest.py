"""Parametrizes every test that uses the `meter` fixture over the meters that this machine can run.

Triton reads TRITON_INTERPRET when it is imported, so test_triton.py runs these tests again in a subprocess.
"""

import os

import pytest
import torch

from torchember.kernels import create_meter
from torchember.kernels.operator_meter import OperatorMeter

USES_TRITON_INTERPRETER = os.environ.get("TRITON_INTERPRET") == "1"
CPU = torch.device("cpu")


def create_triton_meter(device):
    from torchember.kernels.cuda.meter import TritonMeter

    return TritonMeter(torch.device(device))


METER_FACTORIES = {
    "numba": lambda: create_meter(CPU),
    "operators": lambda: OperatorMeter(CPU),
    "no_float64": lambda: OperatorMeter(CPU, has_float64=False),
    "interpreted": lambda: create_triton_meter(CPU),
    "cuda_triton": lambda: create_triton_meter("cuda"),
    "cuda_operators": lambda: OperatorMeter(torch.device("cuda")),
}


@pytest.fixture(autouse=USES_TRITON_INTERPRETER)
def patch_language_once_per_launch(monkeypatch):
    """The interpreter patches `triton.language` again in every call of a device function, which is 40% of its time."""
    from triton import language
    from triton.runtime import interpreter

    patch_language, patched_modules = interpreter._patch_lang, set()

    def patch_language_once(function):
        if language.core.is_builtin(language.load):  # a launch is starting
            patched_modules.clear()
        elif function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_language_once)


def pytest_generate_tests(metafunc):
    if "meter_factory" in metafunc.fixturenames:
        params = [
            pytest.param(factory, id=name, marks=[pytest.mark.gpu] * name.startswith("cuda"))
            for name, factory in METER_FACTORIES.items()
            if (name == "interpreted") == USES_TRITON_INTERPRETER
        ]
        metafunc.parametrize("meter_factory", params)


@pytest.fixture
def meter(meter_factory):
    torch.manual_seed(0)
    return meter_factory()
