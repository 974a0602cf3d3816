"""This module starts a real SLURM on loopback, with a CPU node and two nodes that have simulated GPUs."""

import getpass
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

PATH = f"{os.environ['PATH']}:/usr/sbin"
MISSING = [name for name in ("munged", "slurmctld", "slurmd", "sbatch", "bwrap") if not shutil.which(name, path=PATH)]
# Without cgroups SLURM guesses which processes are a job's. A PID namespace keeps its signals from all others, and
# ends the jobs with their daemon.
CONTAINED = ["bwrap", "--dev-bind", "/", "/", "--unshare-pid", "--proc", "/proc", "--new-session", "--die-with-parent"]
MEMORY_MB, SHORT_MINUTES = 3000, 25


def _free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Cluster:
    def __init__(self, top):
        self.env = {"SLURM_CONF": str(top / "slurm.conf"), "PATH": f"{top / 'bin'}:{PATH}"}

    def run(self, *words):
        return subprocess.run(words, env=os.environ | self.env, capture_output=True, text=True).stdout

    def jobs(self):
        """Return every job since the cluster started, as `scontrol` shows it."""
        lines = self.run("scontrol", "--oneliner", "show", "jobs").splitlines()
        return [dict(word.split("=", 1) for word in line.split() if "=" in word) for line in lines if "JobId=" in line]


def _configure(top):
    control, cpu, gpu, second = _free_ports(4)
    user, node = getpass.getuser(), f"NodeAddr=127.0.0.1 NodeHostname=localhost CPUs=4 RealMemory={MEMORY_MB}"
    (top / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost=localhost(127.0.0.1)
        SlurmctldPort={control}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        SlurmUser={user}
        SlurmdUser={user}
        AuthInfo=socket={top}/munge.socket
        StateSaveLocation={top}/state
        SlurmdSpoolDir={top}/spool-%n
        SlurmctldPidFile={top}/slurmctld.pid
        SlurmdPidFile={top}/slurmd-%n.pid
        SlurmdParameters=config_overrides
        ProctrackType=proctrack/pgid
        TaskPlugin=task/none
        MpiDefault=none
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU_Memory
        SchedulerParameters=sched_interval=1,batch_sched_delay=0
        MinJobAge=3600
        ReturnToService=2
        GresTypes=gpu
        NodeName=c1 Port={cpu} {node}
        NodeName=g1 Port={gpu} {node} Gres=gpu:old:1,gpu:new-80gb:1
        NodeName=g2 Port={second} {node} Gres=gpu:old:1
        PartitionName=cpu Nodes=c1 Default=YES
        PartitionName=gpu Nodes=g1 MaxTime=1-00:00:00
        PartitionName=pair Nodes=g1,g2
        PartitionName=short Nodes=g1 MaxTime={SHORT_MINUTES}
    """)
    for name in ("old", "new-80gb"):
        (top / f"gpu-{name}").symlink_to("/dev/null" if name == "old" else "/dev/zero")
    (top / "gres.conf").write_text(
        "".join(f"NodeName=g1 Name=gpu Type={t} File={top}/gpu-{t}\n" for t in ("old", "new-80gb"))
        + f"NodeName=g2 Name=gpu Type=old File={top}/gpu-old\n"
    )
    (top / "bin").mkdir()
    # Snakemake's plugin strips SLURM_CONF before it calls srun. Nothing that a job starts can reach the Hub.
    (top / "bin/srun").write_text(
        f"#!/bin/sh\nSLURM_CONF={top}/slurm.conf HF_ENDPOINT=http://127.0.0.1:{control}/no-network "
        f'exec {shutil.which("srun")} "$@"\n'
    )
    (top / "bin/srun").chmod(0o755)
    (top / "munge.key").write_bytes(os.urandom(1024))
    (top / "munge.key").chmod(0o600)


@contextmanager
def start(top):
    _configure(top)
    cluster = Cluster(top)
    munge = [f"--{name}={top}/munge.{end}" for name, end in [("socket", "socket"), ("key-file", "key")]]
    munge += [f"--{name}-file={top}/munge.{name}" for name in ("pid", "seed", "log")]
    commands = [["munged", "--foreground", "--force", *munge], ["slurmctld", "-D"]]
    commands += [["slurmd", "-D", "-N", name] for name in ("c1", "g1", "g2")]
    with ExitStack() as running, (top / "daemons.log").open("w") as log:
        for command in commands:
            daemon = subprocess.Popen([*CONTAINED, *command], env=os.environ | cluster.env, stdout=log, stderr=log)
            running.callback(daemon.wait)
            running.callback(daemon.terminate)
            wait_for(lambda: (top / "munge.socket").exists(), top / "daemons.log")
        wait_for(lambda: set(cluster.run("sinfo", "-h", "-N", "-o", "%t").split()) == {"idle"}, top / "daemons.log")
        yield cluster


def wait_for(condition, log, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)
    return found
