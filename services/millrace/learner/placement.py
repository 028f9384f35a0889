"""Which teacher workers host which of a job's teacher instances."""

from collections.abc import Mapping, Sequence


def place(
    instances: Sequence[str], workers: Sequence[str], before: Mapping[str, Sequence[str]]
) -> dict[str, list[str]]:
    """Every instance gets a worker and every worker an instance, with as few moves as possible."""
    hosts = {name: [w for w in before.get(name, ()) if w in workers] for name in instances}
    if not instances or not workers:
        return hosts

    def load(worker: str) -> int:
        return sum(worker in each for each in hosts.values())

    for name in (name for name in instances if not hosts[name]):
        # A spare replica of another teacher is given up before two teachers must share a worker.
        richest = max(hosts.values(), key=len)
        if len(richest) > 1 and all(map(load, workers)):
            richest.pop()
        hosts[name] = [min(workers, key=load)]
    for idle in [worker for worker in workers if not load(worker)]:
        if load(busiest := max(workers, key=load)) > 1:
            hosted = next(each for each in reversed(hosts.values()) if busiest in each)
            hosted[hosted.index(busiest)] = idle
        else:
            min(hosts.values(), key=len).append(idle)
    return hosts
