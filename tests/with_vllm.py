"""Run a script through the real vLLM engine on a CPU: python with_vllm.py SYNCS SCRIPT [FLAGS]

After SYNCS weight syncs the engine is woken without its weights, as a faulty sync would leave it.
"""

import itertools
import runpy
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

if not torch.cuda.is_available():
    import vllm_cpu_shim  # noqa: F401 (before vllm)

import vllm  # noqa: E402

syncs, sys.argv = int(sys.argv[1]), sys.argv[2:]
apply_model, calls = vllm.LLM.apply_model, itertools.count(1)
vllm.LLM.apply_model = lambda llm, function: apply_model(llm, function) if next(calls) <= syncs else None
runpy.run_path(sys.argv[0], run_name="__main__")
