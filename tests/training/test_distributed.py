"""transformers.distributed-quantized, and loading in shares. One torchrun serves all, since it takes long to start."""

import json

import pytest
import torch
import transformers
from packaging.version import Version

from tests.patches.libraries import upstream
from tests.processes import run_python

from .twins import write_twins
from .two_processes import JOBS, MODELS

pytestmark = pytest.mark.slow

IS_OFFERED = {
    f"{job.__name__}:{model}": torch.__version__ >= first_torch and Version(transformers.__version__) >= Version(first)
    for job, (models, first_torch, first) in JOBS.items()
    for model in models
}


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    upstream("peft")
    folder = tmp_path_factory.mktemp("distributed")
    for name, (form, family, settings) in MODELS.items():
        write_twins(folder / name, form, family, **settings)
    selected = [item.callspec.id for item in request.session.items if item.originalname == test_job.__name__]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    jobs = filter(IS_OFFERED.get, selected)
    run_python(*launcher, "-m", "tests.training.two_processes", folder, *jobs, CUDA_VISIBLE_DEVICES="")
    return [json.loads((folder / f"{rank}.json").read_bytes()) for rank in range(2)]


@pytest.mark.parametrize("name", IS_OFFERED)
def test_job(outcomes, name):
    if not IS_OFFERED[name]:
        pytest.skip("this torch or transformers is too old for it")
    for of_process in outcomes:
        assert of_process[name] == "passed", of_process[name]


@pytest.mark.skipif(IS_OFFERED["tensor_parallel:awq"], reason="this transformers is new enough")
def test_an_older_transformers_refuses_tensor_parallelism(twins):
    with pytest.raises(ValueError, match=r"tp_plan is set on a transformers before 5\.17"):
        twins("compressed-tensors").packed(tp_plan="auto")
