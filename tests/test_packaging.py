"""The installed command, and the rules that keep it quick to start."""

import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.helpers import PROJECT_DIRECTORY, run_jolo


def list_modules_loaded_by(statement):
    program = f"import sys; {statement}; print(*sys.modules)"
    return set(
        subprocess.check_output(
            [sys.executable, "-c", program], cwd=PROJECT_DIRECTORY, text=True
        ).split()
    )


def test_the_cli_module_imports_no_slow_library():
    assert not list_modules_loaded_by("import cli") & {"numpy", "torch", "numba", "av", "h5py"}


def test_the_pipeline_never_loads_torch_or_the_models():
    sources = (PROJECT_DIRECTORY / "pipeline").rglob("*.py")
    names = [
        ".".join(path.relative_to(PROJECT_DIRECTORY).with_suffix("").parts) for path in sources
    ]
    assert not list_modules_loaded_by(f"import {', '.join(names)}") & {"torch", "models", "decord"}


def test_training_needs_no_decoder():
    assert not list_modules_loaded_by(
        "import models.training.train, models.evaluation.evaluate"
    ) & {
        "av",
        "decord",
        "cv2",
    }


def test_doctor_tries_the_decoders():
    output = run_jolo("doctor").output
    assert re.search(r"^PyAV +yes", output, re.M) and re.search(r"^decord +yes", output, re.M)
    assert "CUDA flow kernel" in output and "unexpected" not in output


@pytest.mark.parametrize("source_kind", ["wheel", "git"])
def test_an_install_from_the_files_that_docker_copies_works_anywhere(tmp_path, source_kind):
    source, environment = tmp_path / "source", tmp_path / "environment"
    source.mkdir()
    stage = (PROJECT_DIRECTORY / "docker/Dockerfile").read_text().split("\nFROM ")[1]
    for line in re.findall(r"^COPY (.+)", stage, re.M):
        *names, target = line.split()
        for name in names:
            if (PROJECT_DIRECTORY / name).is_dir():
                shutil.copytree(
                    PROJECT_DIRECTORY / name, source / target, ignore=lambda *_: ["__pycache__"]
                )
            else:
                shutil.copy(PROJECT_DIRECTORY / name, source / target)

    def run_command(*command, cwd=tmp_path):
        return subprocess.check_output(command, cwd=cwd, text=True)

    if source_kind == "wheel":
        run_command(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
        requirement = next(source.glob("dist/*.whl"))
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "All"]):
            run_command("git", *step, cwd=source)
        requirement = f"git+file://{source}"
    # The new environment uses this one's dependencies, but not its editable install.
    venv.create(environment, symlinks=True)
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    pip = [environment / "bin/python", "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    run_command(*pip, "--ignore-installed", requirement)
    shutil.rmtree(source)

    assert "demo" in run_command(environment / "bin/jolo", "--help")
    program = "from pipeline.flow import cuda; print(cuda.__file__, '__global__' in cuda.SOURCE)"
    assert run_command(environment / "bin/python", "-c", program).split() == [
        str(packages / "pipeline/flow/cuda.py"),
        "True",
    ]

    def list_package_files(root):
        paths = (path for name in ("models", "pipeline") for path in Path(root, name).rglob("*.*"))
        return {path.relative_to(root) for path in paths if "__pycache__" not in path.parts}

    assert list_package_files(packages) == list_package_files(PROJECT_DIRECTORY)


@pytest.mark.parametrize(
    ("version", "installed_cuda", "cuda", "is_rebuilt"),
    [
        ("3.14.2", 0, 0, False),
        ("3.14.2", 1, 0, False),
        ("3.14.2", 0, 1, True),
        ("3.15.0", 1, 1, True),
    ],
)
def test_make_rebuilds_an_outdated_environment(tmp_path, version, installed_cuda, cuda, is_rebuilt):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").write_text(f"#!/bin/sh\necho Python {version}\n")
    (tmp_path / "bin/python").chmod(0o755)
    (tmp_path / "pyvenv.cfg").touch()
    (tmp_path / ".installed").write_text(f"cuda={installed_cuda}\n")
    command = ["make", "--dry-run", "setup", f"VENV={tmp_path}", f"CUDA={cuda}"]
    assert (
        "--clear" in subprocess.check_output(command, cwd=PROJECT_DIRECTORY, text=True)
    ) == is_rebuilt


def test_the_docker_base_has_pytorchs_cuda_version():
    version = re.search(
        r"^cuda-toolkit==(.*)", (PROJECT_DIRECTORY / "constraints.txt").read_text(), re.M
    )[1]
    assert f"ARG CUDA={version}\n" in (PROJECT_DIRECTORY / "docker/Dockerfile").read_text()
