"""The examples run as scripts, and show what they claim."""

import re
from pathlib import Path

import pytest
from ranks import ROOT, run_script

EXAMPLES = ROOT / "examples"


def result(output):
    return float(re.search(r"result: (\S+)", output)[1])


@pytest.mark.soak
def test_same_run():
    lines = run_script(EXAMPLES / "same_run.py").strip().splitlines()
    stock, dpx = (float(line.split()[-1]) for line in lines[-2:])
    assert stock > 1e-2
    assert dpx < 1e-9


@pytest.mark.slow
def test_fine_tune():
    pytest.importorskip("transformers")
    lines = run_script(EXAMPLES / "fine_tune.py", "--tiny").strip().splitlines()
    untrained, stock, dpx = (float(line.split()[-1]) for line in lines[-3:])
    assert stock > untrained / 100
    assert dpx < 1e-9


@pytest.mark.parametrize("name", ["language_model.py", "gan.py"])
def test_one_device_and_two_end_alike(name):
    assert result(run_script(EXAMPLES / name, 2)) == pytest.approx(result(run_script(EXAMPLES / name, 1)), abs=1e-9)


@pytest.mark.soak
def test_graph_net():
    pytest.importorskip("torch_geometric")
    one, two = (result(run_script(EXAMPLES / "graph_net.py", devices, 200)) for devices in (1, 2))
    assert two == pytest.approx(one, abs=1e-9)
    assert one < 1.1  # The best constant guess gives that.


@pytest.mark.soak
def test_lora():
    pytest.importorskip("peft")
    outputs = (run_script(EXAMPLES / "lora.py", devices, "--tiny") for devices in (1, 2))
    one, two = (re.findall(r"(\S+) similarity, and \d+ of (\d+) dates right, such as (.*)", each) for each in outputs)
    assert two == one
    (before, _, _), (after, count, _) = two
    assert float(after) > float(before) + 0.1
    assert count == "40"


def test_notebook_dp():
    output = run_script(EXAMPLES / "notebook_dp.py")
    assert "The same run on 1 and 3 devices" in output
    assert result(output) > 0.9


@pytest.mark.soak
def test_another_apps_sweep_gives_each_job_its_own_world_and_one_folder():
    run_script(EXAMPLES / "hydra_app" / "train.py", "--multirun", "hardware.devices=2,1,3", "strategy=ddp,dp")
    (sweep,) = Path("multirun").glob("*/*")
    slopes = [[float(path.read_text()) for path in (sweep / str(job)).glob("slope-*")] for job in range(6)]
    assert list(map(len, slopes)) == [2, 1, 1, 1, 3, 1]
    assert [slope for job in slopes for slope in job] == pytest.approx([slopes[2][0]] * 9, abs=1e-9)
    assert not Path("outputs").exists()


@pytest.mark.slow
def test_lightning_cli_by_name_and_by_config():
    script = EXAMPLES / "lightning_cli.py"
    by_name = "--trainer.strategy", "dpx_ddp", "--trainer.accelerator", "cpu", "--trainer.max_epochs", 3
    one = run_script(script, "fit", *by_name, "--trainer.devices", 1)
    two = run_script(script, "fit", "--config", EXAMPLES / "lightning_cli.yaml")
    assert "2 x cpu" in two
    assert result(two) == pytest.approx(result(one), abs=2e-6)


def test_the_readmes_script_prints_what_the_readme_says():
    script = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    Path("train.py").write_text(script)
    assert f"loss {re.search(r'# loss (0.[0-9]+)', script)[1]}" in run_script("train.py")
