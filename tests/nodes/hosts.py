"""Hosts on this machine: each has its own network, process and mount namespaces, a home, and an sshd."""

import os
import shlex
import site
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import until

_BOOT = """
mount --bind {home}/passwd /etc/passwd
mount -t tmpfs tmpfs /run && mkdir /run/sshd
hostname {name}
echo '{address} {name}' | cat /etc/hosts - >{home}/hosts && mount --bind {home}/hosts /etc/hosts
until ip link show {name} >/dev/null 2>&1; do sleep 0.05; done
ip link set lo up && ip address add {address}/24 dev {name} && ip link set {name} up
/usr/sbin/sshd -D -e -f {home}/sshd_config &
wait
"""


def sh(command):
    subprocess.run(shlex.split(command), check=True)


def make_bridge(address):
    sh("ip link add erne type bridge")
    sh(f"ip address add {address}/24 dev erne")
    sh("ip link set erne up")


def _seed_venv(venv):
    """There is no network, so Erne's dependencies are borrowed. `ray up` installs Erne itself."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
    for name in ("pip", "ray", "serve"):
        script = Path(sys.executable).with_name(name).read_text().partition("\n")[2]
        (venv / "bin" / name).write_text(f"#!{venv}/bin/python\n{script}")
        (venv / "bin" / name).chmod(0o755)


def boot_host(home, name, address, key):
    """Killing the returned process ends everything on the host."""
    home.mkdir()
    _seed_venv(home / "erne-venv")
    inherited = {
        key: os.environ[key] for key in ("HF_HOME", "XDG_CACHE_HOME", "HF_HUB_OFFLINE", "RAY_TMPDIR")
    }
    environment = inherited | {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_NO_COMPILE": "0"}
    users = [line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("root:")]
    (home / "passwd").write_text("\n".join([f"root::0:0::{home}:/bin/bash", *users, ""]))
    (home / ".bash_profile").write_text("[ ! -f ~/.bashrc ] || . ~/.bashrc\n")
    (home / ".bashrc").touch()
    # Ray on a worker probes the clouds' metadata addresses unless this exists.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    (home / "sshd_config").write_text(
        f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nUsePAM no\nPasswordAuthentication no\n"
        f"PidFile none\nLogLevel ERROR\nSetEnv {' '.join(f'{k}={v}' for k, v in environment.items())}\n"
    )
    isolate = ["unshare", "--net", "--pid", "--uts", "--fork", "--kill-child", "--mount-proc"]
    host = subprocess.Popen([*isolate, "bash", "-ec", _BOOT.format(home=home, name=name, address=address)])
    until(lambda: Path(f"/proc/{host.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
    sh(f"ip link add {name}-port type veth peer name {name} netns {host.pid}")
    sh(f"ip link set {name}-port master erne up")
    return host
