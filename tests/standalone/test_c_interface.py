"""Libraries as C and C++ programs use them."""

import os
import re

import pytest

from tests.standalone.support import (
    assert_prints_the_scores,
    build_for_contract,
    keeping_sources,
    link_contract,
    output_of,
)
from tvm_ext.codegen.standalone.c_text import packaged
from tvm_ext.runtime import Session

STRICT = ("-Wall", "-Wextra", "-pedantic", "-Werror")


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    """A folder with two static libraries and their C sources."""
    folder = tmp_path_factory.mktemp("archives")
    build_for_contract(folder, cc=keeping_sources(folder))
    return folder


@pytest.mark.parametrize(
    ("checks", "arguments"),
    [
        ("-Wall -Wextra -Werror", []),
        ("-fsanitize=address,undefined -fno-sanitize-recover=all", []),
        ("-fsanitize=thread", ["--no-fork"]),  # it lets no child start threads
    ],
)
def test_the_headers_promises(built, archives, checks, arguments):
    sources = ("-D_GNU_SOURCE", *archives.glob("*.c"))  # linked first, so they replace our objects
    program = link_contract(archives, "gcc", *checks.split(), *sources)
    # The sanitizers of older compilers cannot cope with today's address randomisation.
    assert_prints_the_scores(built, "setarch", "-R", program, *arguments)


@pytest.mark.parametrize("language", ["gcc -x c -std=c99", "g++ -x c++ -std=c++11"])
def test_the_header_is_clean(built, language):
    output_of(*language.split(), *STRICT, "-trigraphs", "-fsyntax-only", built.header)


def test_a_library_needs_only_libc_and_exports_only_its_interface(built):
    dynamic = output_of("readelf", "-d", built.library)
    assert {*re.findall(r"NEEDED.*\[(\w+)", dynamic)} <= {"libc", "libm", "libpthread"}
    assert "TEXTREL" not in dynamic
    exports = output_of("nm", "-D", "--defined-only", "-j", built.library).split()
    assert {name for name in exports if not name.startswith("net_")} == {
        *("tvm_ext_loaded_model", "__tvm_ffi_main", "__tvm_ffi_net")
    }
    segments = re.findall(
        r"LOAD(?:\s+\S+){4}\s+(\S+) (...)", output_of("readelf", "-lW", built.library)
    )
    assert max((int(size, 16), rights) for size, rights in segments) >= (built.weight_bytes, "")
    assert all(int(size, 16) < 8192 for size, rights in segments if "W" in rights)


@pytest.fixture(scope="module")
def count_cores(tmp_path_factory):
    """Our count of the cores, on a tree of files that stands for /proc and /sys."""
    folder = tmp_path_factory.mktemp("cores")
    head = "#include <stdint.h>\n#include <stdio.h>\n#include <string.h>\n"
    cores = "#include <sched.h>\n#undef CPU_COUNT\n#define CPU_COUNT(allowed) 16\n"
    main = 'int main(void) { printf("%d", usable_cores()); }'
    source = head + cores + packaged("system.h") + packaged("linux_machine.c") + main
    flags = ("-w", "-D_GNU_SOURCE", '-DFILE_ROOT="."', "-x", "c", "-")
    output_of("gcc", *flags, "-o", folder / "cores", input=source)
    return folder / "cores"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "max 100000"}, 16),
        ("0::/\n", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b\n", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "900000 100000"}, 2),
        ("0::/a:b\n", {"a:b/cpu.max": "1000 100000"}, 1),
        (
            "5:cpuset:/x\n4:cpu,cpuacct:/docker/hidden\n",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ("nonsense\n0::/" + "long/" * 200, {"cpu.max": "500000 100000"}, 5),
    ],
)
def test_the_default_threads_obey_the_quota(count_cores, tmp_path, groups, files, cores):
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **paths}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert output_of(count_cores, cwd=tmp_path) == str(cores)


def test_the_default_threads_obey_the_affinity(built):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert Session(built.library).threads == 1
    finally:
        os.sched_setaffinity(0, allowed)
