"""NDIF's own sandboxing actor, on a CPU. It logs each job, and takes its time limit from a file."""

import os
from pathlib import Path

import ray
import torch
from ndif.services.ray.sandbox import host
from ndif.services.ray.sandbox.model import SandboxModelDeployment
from nnsight.modeling.huggingface import HuggingFaceModel

STATE = Path(os.environ["MECHDX_LIVE"])


@ray.remote(num_cpus=0)
class CpuActor(SandboxModelDeployment):
    def load_from_disk(self):
        torch.cuda.synchronize = lambda *args: None
        host.RUNNER_ENV += ("HF_ENDPOINT",)
        self.gpu_mem_bytes_by_id = {}
        model = HuggingFaceModel.from_model_key(self.model_key, dispatch=True, device="cpu", dtype=self.dtype_name)
        model._module.requires_grad_(False)
        return model

    async def run(self, request):
        with (STATE / "jobs").open("a") as log:
            log.write("trusted\n" if request.trusted else "sandbox\n")
        limit = STATE / "time-limit"
        self.execution_timeout = float(limit.read_text()) if limit.exists() else None
        await SandboxModelDeployment.run(self, request)
