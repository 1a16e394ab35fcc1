import os
import platform
import sys

import docker

from bench import (
    bursts,
    checkpoints,
    evaluations,
    inside,
    kinds,
    pages,
    recall,
    scale,
    serving,
    speed,
)
from tests.support.fleet import clear_environment

PARTS = {
    part.__name__: part
    for part in (
        *(speed.call, speed.start, speed.throughput, speed.cli),
        *(kinds.kinds, inside.terminal, inside.port, recall.recall),
        *(checkpoints.files, checkpoints.blocks, checkpoints.project, checkpoints.repository),
        *(checkpoints.gigabyte, checkpoints.history),
        *(bursts.forks, bursts.burst, bursts.thousand, bursts.through_commands),
        *(serving.http, serving.http_input, serving.neighbours),
        *(evaluations.adapters, evaluations.samples, pages.console),
        *(scale.workers, scale.soak, scale.flood, scale.failover, scale.redis),
    )
}

if set(sys.argv[1:]) - PARTS.keys():
    sys.exit(f"The parts are: {' '.join(PARTS)}")
clear_environment()
engine = docker.from_env().info()
print(
    f"{os.cpu_count()} cores, {engine['MemTotal'] / 2**30:.0f} GiB, Linux {platform.release()}, "
    f"Docker {engine['ServerVersion']}, cgroup v{engine['CgroupVersion']}, "
    f"Python {platform.python_version()}"
)
for name in sys.argv[1:] or PARTS:
    print(f"\n{name}: {PARTS[name].__doc__}", flush=True)
    PARTS[name]()
