import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import quant
from tests.tuning.models import calibrated, chain

RANK = """
import sys, torch, quant
from safetensors.torch import save_file
from quant.execution.ranks import gathered
from quant.tuning.damage import WeightDamage
from tests.tuning.models import calibrated, chain

folder, rank = sys.argv[1], int(sys.argv[2])
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
scored, start = [], WeightDamage.__init__
WeightDamage.__init__ = lambda *arguments: scored.append(1) or start(*arguments)
model, batches = chain()
plan = quant.tune(model, batches, weight_bits=4.5)
plan.save(f"{folder}/{rank}.yaml")
save_file({"output": calibrated(model, plan, batches)(batches[0]).detach()}, f"{folder}/{rank}.safetensors")
eight_bit = torch.full((2,), rank + 1.0).to(torch.float8_e4m3fn)
assert [each.float().sum() for each in gathered(lambda: eight_bit)] == [2, 4]
try:
    calibrated(model, plan, [batches[0], batches[1] * torch.nan])
except quant.QuantplanError as error:
    print(len(scored), error)
torch.distributed.destroy_process_group()
"""


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface as Linux does")
def test_two_ranks_share_the_work_and_give_what_one_process_gives(tmp_path, one_thread):
    settings = {"cwd": Path(__file__).parents[2], "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "text": True}
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK, tmp_path, str(rank)], stdout=subprocess.PIPE, **settings)
        for rank in range(2)
    ]
    try:
        printed = [rank.communicate(timeout=300)[0].splitlines()[-1].split(maxsplit=1) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    model, batches = chain()
    plan = quant.tune(model, batches, weight_bits=4.5, cache=False)
    output = calibrated(model, plan, batches)(batches[0])
    for rank, (_, refusal) in enumerate(printed):
        assert (tmp_path / f"{rank}.yaml").read_text() == plan.to_yaml()
        assert torch.equal(load_file(tmp_path / f"{rank}.safetensors")["output"], output)
        assert refusal.startswith("NaN or infinity reached the layer 0")
    assert [int(scored) for scored, _ in printed] == [3, 2]
