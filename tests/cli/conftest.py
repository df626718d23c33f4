from dataclasses import dataclass

import pytest

from tests.cli.models import write_onnx
from tvm_ext.cli.arguments import parse
from tvm_ext.cli.main import run_command


@dataclass
class Result:
    status: int
    out: str
    err: str

    def fails_with(self, *words):
        assert self.status in (1, 2), self
        assert self.err.startswith("tvm-ext: ") and self.err.count("\n") == 1, self.err
        assert all(word in self.err for word in words), self.err


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = run_command(parse([str(argument) for argument in arguments]))
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_onnx(tmp_path_factory.mktemp("model") / "model.onnx")


@pytest.fixture(scope="session")
def library(model):
    path = model.with_name("model.so")
    assert run_command(parse(["compile", str(model), "-o", str(path), "--no-check"])) == 0
    return path
