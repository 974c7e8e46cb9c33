"""The wheel, used from outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = ("analyzer", "quant", "configs")


def test_the_wheel_is_whole_and_works_elsewhere(tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, checkout)
    files = [path.relative_to(checkout) for folder in SOURCES for path in (checkout / folder).rglob("*.*")]
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=checkout, check=True)

    with zipfile.ZipFile(next(checkout.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
        packed = {name.replace("quant/configs/", "configs/") for name in wheel.namelist() if ".dist-info" not in name}
    assert packed == {path.as_posix() for path in files}

    code = "import quant; print(quant.__file__, quant.load_recipe('w4a16').weights)"
    environment = {**os.environ, "PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert printed == f"{site / 'quant' / '__init__.py'} int4 / group 128\n"
