"""llm-compressor's folder with the settings of one of ours. It runs in that toolkit's own environment.

python llm_compressor_folder.py MODEL WINDOWS.safetensors OUR_FOLDER OBSERVER OUTPUT
"""

import json
import sys
from pathlib import Path

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

name, windows, ours, observer, output = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)  # on a CPU, its fastest and most exact type
data = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in load_file(windows)["ids"]]
config = json.loads(Path(ours, "config.json").read_text())["quantization_config"]
settings = {key: config[key] for key in ("config_groups", "ignore", "kv_cache_scheme")}
for group in settings["config_groups"].values():
    group["weights"]["observer"] = observer
    if group["input_activations"] and group["input_activations"]["dynamic"] == "local":
        group["input_activations"]["observer"] = "static_minmax"  # as in its preset
if settings["kv_cache_scheme"]:
    settings["kv_cache_scheme"]["observer"] = "static_minmax"

modifier = GPTQModifier if "gptq" in Path(ours, "plan.yaml").read_text() else QuantizationModifier
oneshot(model=model, dataset=torch.utils.data.DataLoader(data), recipe=modifier(**settings))
model.save_pretrained(output, save_compressed=True)
