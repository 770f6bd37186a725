"""Six workers on three hosts under random kills, stops, cuts and TCP resets. `make soak` runs it.

SOAK_SECONDS (600) is its length, SOAK_GROUP is `dynamic` or `fixed`, and SOAK_SEED repeats a sequence of faults.
Resets, a short stop or a short cut may fail nothing. After any other fault the workers that it hit rejoin, and then
nothing may fail.
"""

import collections
import os
import random
import signal
import statistics
import time

import soak_load as load

from harness import MIB, Hung, heap_in_use, shut_down, until

PEER_TIMEOUT = 4
SHORT, LASTING = (0.1, 1.0), (PEER_TIMEOUT + 1.5, PEER_TIMEOUT + 3)
# This worker is never killed and never has to rejoin, so whatever leaks piles up in it.
ELDER = 2
# How much the elder's medians may grow. Under a steady load with a level heap, resident memory swung by 20 MiB.
GROWTH = {"resident MiB": 32, "heap MiB": 4, "descriptors": 8, "threads": 8}


class Soak:
    def __init__(self, cluster, journals, size, seed):
        self.cluster, self.journals, self.size, self.random = cluster, journals, size, random.Random(seed)
        self.hosts = cluster.hosts(load.SIZE // 2)
        cluster.new_address(self.hosts[0].address)
        self.workers = [self.spawn(rank) for rank in range(load.SIZE)]
        self.counts, self.faults, self.spells = collections.Counter(), [], 0
        self.join(range(load.SIZE))

    def spawn(self, rank):
        return self.cluster.worker(f"w{rank}", host=self.hosts[rank // 2])

    def everyone(self, function, *args):
        return [worker.do(function, *args) for worker in self.workers]

    def join(self, ranks):
        for rank in ranks:
            self.workers[rank].start(load.join, rank, self.size, PEER_TIMEOUT, self.journals)
        for rank in ranks:
            self.workers[rank].result(timeout=60)
        pids = [worker.pid for worker in self.workers]
        for worker in self.workers:
            until(lambda worker=worker: worker.do(load.reaches_all, pids), f"{worker.name} to reach every worker")
        self.everyone(load.begin)
        self.check_progress()
        self.spells += 1
        self.everyone(load.set_calm, self.spells)

    def rejoin(self, ranks):
        for rank in ranks:
            self.workers[rank].do(load.leave)
        self.join(ranks)

    def rounds(self, worker):
        rounds, counts, faults = worker.do(load.report)
        self.counts.update(counts)
        for fault in faults:
            print(f"FAULT on {worker.name}: {fault}")
        self.faults += faults
        return rounds

    def check_progress(self):
        for worker, before in [(worker, self.rounds(worker)) for worker in self.workers]:

            def advanced(worker=worker, before=before):
                time.sleep(load.PAUSE)
                return all(now > then + 1 for now, then in zip(self.rounds(worker), before, strict=True))

            until(advanced, f"every thread of {worker.name} to get on")

    def victims(self, count):
        return self.random.sample([rank for rank in range(load.SIZE) if rank != ELDER], count)

    def kill(self):
        self.everyone(load.set_calm, None)
        ranks = self.victims(self.random.choice([1, 1, 2, 3]))
        print(f"  of {ranks}")
        for rank in ranks:
            self.rounds(self.workers[rank])
            self.workers[rank].kill()
        time.sleep(self.random.choice([0, 0.5]))
        for rank in ranks:
            self.workers[rank] = self.spawn(rank)
        self.join(ranks)

    def stop(self, rank, span):
        print(f"  of {rank}")
        self.workers[rank].stop()
        time.sleep(self.random.uniform(*span))
        self.workers[rank].resume()

    def cut(self, host, span):
        print(f"  of host {host}")
        self.hosts[host].isolate()
        time.sleep(self.random.uniform(*span))
        self.hosts[host].heal()

    def short_stop(self):
        self.stop(self.random.randrange(load.SIZE), SHORT)

    def short_cut(self):
        self.cut(self.random.randrange(len(self.hosts)), SHORT)

    def resets(self):
        """Ten times a second, for up to three, one host's links are reset."""
        victims = self.random.choices(self.hosts, k=self.random.randint(1, 30))
        aborted = 0
        for host in victims:
            aborted += len(host.reset_links())
            time.sleep(0.1)
        print(f"  of {aborted} links")
        assert aborted > 0
        self.counts["links reset"] += aborted
        pids = [worker.pid for worker in self.workers]
        assert all(self.everyone(load.reaches_all, pids)), "a reset has lost a worker"

    def lasting_stop(self):
        self.everyone(load.set_calm, None)
        [rank] = self.victims(1)
        self.stop(rank, LASTING)
        self.rejoin([rank])

    def lasting_cut(self):
        self.everyone(load.set_calm, None)
        host = self.random.choice([host for host in range(len(self.hosts)) if host != ELDER // 2])
        self.cut(host, LASTING)
        self.rejoin([2 * host, 2 * host + 1])

    def run(self, seconds):
        """Gives the elder's resident memory, heap, descriptors and threads after each fault."""
        began, elder, samples = time.monotonic(), self.workers[ELDER], []
        faults = [self.kill, self.kill, self.short_stop, self.short_cut, self.lasting_stop, self.lasting_cut]
        faults += [self.resets] * 2
        while time.monotonic() < began + seconds:
            fault = self.random.choice(faults)
            print(f"{time.monotonic() - began:5.0f} s: {fault.__name__}", end="")
            fault()
            self.counts[fault.__name__] += 1
            self.check_progress()
            time.sleep(self.random.uniform(0.5, 2))  # a spell of calm
            memory = [round(size / MIB, 1) for size in (elder.rss(), elder.do(heap_in_use))]
            samples.append((*memory, elder.process.num_fds(), elder.process.num_threads()))
        return samples


def test_soak(cluster, tmp_path, capsys):
    with capsys.disabled():
        run_and_check(cluster, tmp_path)


def run_and_check(cluster, tmp_path):
    seconds, seed = float(os.getenv("SOAK_SECONDS", "600")), int(os.getenv("SOAK_SEED", random.randrange(1 << 32)))
    size = {"dynamic": None, "fixed": load.SIZE}[os.getenv("SOAK_GROUP", "dynamic")]
    print(f"\nSOAK_SEED={seed}")
    journals = tmp_path / "journals"
    journals.mkdir()
    soak = Soak(cluster, journals, size, seed)
    try:
        samples = soak.run(seconds)
        soak.everyone(load.end)
    except Hung:
        # faulthandler prints every thread's stack, which the cluster then shows.
        for worker in soak.workers:
            worker.process.send_signal(signal.SIGABRT)
        for worker in soak.workers:
            until(lambda worker=worker: worker.process.status() == "zombie")
        raise
    for worker in soak.workers:
        soak.rounds(worker)
    runs = collections.Counter(call for journal in journals.iterdir() for call in journal.read_text().split())
    quarter = max(len(samples) // 4, 1)
    early, late = (
        [statistics.median(meter) for meter in zip(*part, strict=True)]
        for part in (samples[quarter : 2 * quarter] or samples, samples[-quarter:])
    )
    print(f"{runs.total()} calls ran; {dict(soak.counts)}")
    print(f"w{ELDER}'s {', '.join(GROWTH)}: {early} in the second quarter, {late} in the last")

    assert not soak.faults
    assert all(soak.counts[operation.__name__] for operation in load.OPERATIONS)
    assert [call for call, times in runs.items() if times > 1] == []
    for (meter, allowed), before, after in zip(GROWTH.items(), early, late, strict=True):
        assert after - before <= allowed, f"{meter} grew from {before} to {after}"
    until(lambda: not any(soak.everyone(load.values_owned)), "every value to be freed")
    shut_down(*soak.workers)
