"""A pytest plugin that sends CPU tensors down the GPU's Triton routes, through Triton's interpreter."""

import os

os.environ["TRITON_INTERPRET"] = "1"

from llm_rl.policy import devices

devices.has_triton = lambda device: True
