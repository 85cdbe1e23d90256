import os

import pytest

from manyheads import ManyheadsError
from manyheads.compute.distributed import process_group
from manyheads.compute.memory import free_in_control_groups
from manyheads.launch import is_main_process, process_count, torch_environment


@pytest.mark.parametrize(
    ("line", "mount", "limit", "in_use", "none"),
    [
        ("0::", "sys/fs/cgroup", "memory.max", "anon", "max"),
        ("4:memory:", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss", str(2**63)),
    ],
)
def test_the_limit_of_a_group_between_ours_and_the_root_is_read(tmp_path, line, mount, limit, in_use, none):
    files = {
        "proc/self/cgroup": f"2:cpu:/other\n{line}/slurm/job/step\n",
        f"{mount}/slurm/job/step/{limit}": none,
        f"{mount}/slurm/job/{limit}": "5000",
        f"{mount}/slurm/job/memory.stat": f"file 3000\n{in_use} 1200\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert min(free_in_control_groups(tmp_path)) == 3800


@pytest.mark.parametrize(
    "names",
    [
        [f"{kind}_COMM_WORLD_{part}" for part in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")]
        for kind in ("OMPI", "MV2")
    ]
    + [["PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"]],
)
def test_a_launch_under_mpirun_is_told_to_torch(monkeypatch, names):
    for name, value in zip(names, "4343", strict=True):
        monkeypatch.setenv(name, value)
    assert (process_count(), is_main_process()) == (4, False)
    expected = {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "3", "MASTER_ADDR": "127.0.0.1"}
    assert expected.items() <= torch_environment().items()
    monkeypatch.setenv(names[2], "2")
    assert "MASTER_ADDR" not in torch_environment()
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(ManyheadsError, match="MASTER_ADDR"), process_group():
        pass
