"""The main job, and what importing the package costs."""

import subprocess
import sys

from jaxobj import demo


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_every_agreement_holds_and_the_figure_is_saved(tmp_path, capsys):
    assert demo.main(["--figure", str(tmp_path / "figure.png")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.endswith("agrees") for line in lines) == 10
    missed = [float(line.split()[-3]) for line in lines if line.endswith("ends elsewhere")]
    assert len(missed) == 2 and min(missed) > 0.1
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_a_failed_agreement_is_a_failed_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "weight_decay", lambda: ("", [], {"SGD": [1.0] * demo.STEPS}))
    monkeypatch.setattr(demo, "adamw", lambda: ("", [], {"AdamW": [1.0], "MAP": [1.0]}))
    monkeypatch.setattr(demo, "regression", lambda: ("", [demo.Row("lasso", 1e-3, False)]))
    assert demo.main(["--figure", str(tmp_path / "figure.png")]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_without_its_extra_the_demo_says_what_to_install():
    run = python("import sys; sys.modules['sklearn'] = None; import jaxobj.demo")
    assert run.returncode == 1
    assert "pip install" in run.stderr
    assert "Traceback" not in run.stderr


def test_importing_starts_no_device_and_loads_no_demo_library():
    run = python(
        "import sys, jaxobj; assert 'optax' not in sys.modules; import jaxobj.posterior, jax;"
        "assert not {'matplotlib', 'sklearn'} & set(sys.modules);"
        "jax.config.update('jax_num_cpu_devices', 2)"  # raises once a device has started
    )
    assert run.returncode == 0, run.stderr
