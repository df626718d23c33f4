"""An AArch64 Python with the peers' own wheels, unpacked into a folder. Nothing is installed."""

import importlib.metadata
import subprocess
import sys
import tempfile
from pathlib import Path

PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
_PACKAGES = [f"{PYTHON}-minimal", f"lib{PYTHON}-minimal", f"lib{PYTHON}-stdlib"]
_PACKAGES += ["libc6", "libexpat1", "libffi8", "libgcc-s1", "libstdc++6", "zlib1g"]
_NUMPY = "numpy==1.26.4"
_PLATFORMS = ("manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64")


def requirement(peer: str) -> str:
    """The version that this Python has."""
    return f"{peer}=={importlib.metadata.version(peer)}"


def system(cache: Path) -> Path:
    """The root of Debian's arm64 Python, from the host's package sources."""
    root = cache / PYTHON
    if root.exists():
        return root
    with tempfile.TemporaryDirectory(dir=cache) as name:
        state = Path(name)
        (state / "partial").mkdir()
        (state / "status").touch()
        settings = {"APT::Architecture": "arm64", "APT::Architectures": "arm64", "Dir::Cache": name}
        settings |= {"Dir::State::Lists": name, "Dir::State::status": f"{name}/status"}
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        subprocess.check_call([*apt, "update"])
        subprocess.check_call([*apt, "download", *_PACKAGES], cwd=state)
        for package in state.glob("*.deb"):
            subprocess.check_call(["dpkg", "--extract", package, state / "root"])
        return (state / "root").rename(root)


def wheels(cache: Path, peer: str) -> Path:
    folder = cache / f"{PYTHON}-{requirement(peer)}"
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        install += ["--only-binary=:all:", *(f"--platform={name}" for name in _PLATFORMS)]
        subprocess.check_call([*install, "--target", folder, _NUMPY, requirement(peer)])
    return folder
