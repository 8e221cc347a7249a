"""What users install is what the tests run."""

import os
import site
import socket
import subprocess
import sys

import pytest

from tests.support.engines import ROOT
from tests.support.server import Server, erne


def test_a_wheel_serves_from_outside_the_checkout(tmp_path):
    """The tests have no network, so the environment borrows its dependencies; but not the checkout."""
    venv = tmp_path / "venv"
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
    install = [venv / "bin/python", "-m", "pip", "install", "--no-index", "--no-deps", "--ignore-installed"]
    subprocess.run([*install, next(tmp_path.glob("*.whl"))], check=True, cwd=tmp_path)
    where = subprocess.check_output(
        [venv / "bin/python", "-c", "import erne_workers as e; print(e.__file__)"], cwd=tmp_path, text=True
    )
    assert where.startswith(str(venv))
    with Server(tmp_path, "--drafter=colocated", command=venv / "bin/erne") as server:
        response = server.client.generate(
            "one, two, three,", max_tokens=12, temperature=0, speculation="tree:8"
        )
        assert response.choices[0].text.startswith(" four, five") and response.speculation.accepted > 0
        assert server.status()["drafters"] == []


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["nobody/no-such-model"], "nobody/no-such-model"),
        (["--port={busy}", "--grpc-port={other}"], "Address already in use"),
        (["--speculation=tree:100"], "speculation"),
    ],
)
def test_a_server_that_cannot_start_says_why_in_one_line(flags, named):
    from tests.support.server import free_ports

    with socket.create_server(("127.0.0.1", 0)) as busy:
        ports = {"busy": busy.getsockname()[1], "other": free_ports(1)[0]}
        result = erne(
            "serve", *(flag.format(**ports) for flag in flags), env=os.environ | {"HF_HUB_OFFLINE": "1"}
        )
    assert result.returncode == 1 and named in result.stderr and result.stderr.count("\n") == 1
