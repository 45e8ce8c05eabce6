"""Several devices, and several processes."""

import socket
import subprocess
import sys

import pytest
from locations import ROOT

SHARDED = str(ROOT / "tests" / "sharded_checks.py")


def start_process(environment, devices, *arguments):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "JAX_ENABLE_X64": "1"}
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=environment | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_processes(*processes):
    try:
        for process in processes:
            output, _ = process.communicate(timeout=1200)
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize(
    "selection", ["not slow", pytest.param("slow", marks=pytest.mark.slow)], ids=["quick", "rest"]
)
def test_sharding_on_four_devices_equals_one(quick_environment, selection):
    wait_for_processes(
        start_process(
            quick_environment,
            4,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-m",
            selection,
            "-p",
            "no:cacheprovider",
            SHARDED,
        )
    )


def test_sharding_across_two_processes_equals_one(quick_environment):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    wait_for_processes(
        *(start_process(quick_environment, 2, SHARDED, str(number), port) for number in range(2))
    )
