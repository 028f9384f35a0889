"""Memory and open files of Redis and every service, over a long job and over many jobs."""

import time

import psutil

import runs
import scripted

STEPS, JOBS = 10_000, 50


def usage(bench: scripted.Bench) -> dict[str, list[float]]:
    """Resident megabytes, descriptors and child processes: the least of a few looks."""
    found: dict[str, list[float]] = {}
    for _ in range(10):
        for child in bench.stack.children:
            process = psutil.Process(child.pids[0])
            now = [
                round(process.memory_info().rss / 1e6, 1),
                process.num_fds(),
                len(process.children()),
            ]
            found[child.name] = list(map(min, now, found.get(child.name, now), strict=False))
        time.sleep(0.1)
    return found


def main() -> None:
    result = {}
    with scripted.running(scripted.Script(), teachers=1) as bench:

        def submit(steps: int) -> str:
            return bench.submit(
                **bench.taught,
                sampling={"group_size": 2},
                train={"steps": steps, "groups_per_step": 2},
            )

        job = submit(STEPS + 1000)
        for step in (1000, STEPS // 2, STEPS):
            while bench.client.job(job).step < step:
                time.sleep(0.5)
            result[f"step {step}"] = usage(bench)
        bench.finish(job)
        for number in range(1, JOBS + 1):
            bench.finish(submit(3))
            if number in (5, JOBS // 2, JOBS):
                result[f"job {number}"] = usage(bench)
    for when, services in result.items():
        print(when, services)
    runs.store("soak", result)


if __name__ == "__main__":
    main()
