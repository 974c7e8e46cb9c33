"""llm-compressor's GPTQ, for benchmarks.gptq. It runs in that toolkit's own environment.

python llm_compressor_gptq.py MODEL WINDOWS.safetensors GROUP_SIZE OUTPUT.safetensors
"""

import sys
import time

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

name, windows, group_size, output = sys.argv[1:]
torch.set_num_threads(1)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)  # on a CPU, its fastest and most exact type
data = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in load_file(windows)["ids"]]
weights = {"num_bits": 4, "strategy": "group", "group_size": int(group_size), "actorder": "weight", "observer": "mse"}
recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])

start = time.process_time()
oneshot(model=model, dataset=torch.utils.data.DataLoader(data), recipe=recipe)
seconds = time.process_time() - start
rounded = {key: tensor.detach().contiguous() for key, tensor in model.named_parameters() if key.endswith("proj.weight")}
save_file({**rounded, "seconds": torch.tensor(seconds)}, output)
