"""Jobs across hosts: the command, the scheduler, each worker and an S3 server in a namespace each.

It needs root, iproute2 and the extra `dev`. The hosts share no folder that they write to. Their
packets pass through this process, which delays them, counts them and can drop them.
"""

import collections
import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import select
import signal
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

from benchmarks.harness import print_header, print_row, run_sections

#: Linux's request for a device that passes bare IP packets to a program.
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
#: With large packets, this process forwards over 1 GB/s.
_MTU = 65000


class Network:
    """Hosts in network namespaces, joined by links that each take `delay` seconds one way."""

    def __init__(self, hosts: list[str], delay: float) -> None:
        self.hosts, self.delay = hosts, delay
        self.addresses = {host: f"10.77.0.{i + 1}" for i, host in enumerate(hosts)}
        self.cut: set[str] = set()
        #: The bytes so far, by sender and receiver.
        self.sent: collections.Counter[tuple[str, str]] = collections.Counter()
        self._stack, self._devices = contextlib.ExitStack(), {}

    def __enter__(self) -> Self:
        self._folder = self._stack.enter_context(tempfile.TemporaryDirectory())
        for host, address in self.addresses.items():
            space, name = f"kmeans-{os.getpid()}-{host}", f"km{os.getpid()}"
            subprocess.run(["ip", "netns", "add", space], check=True)
            self._stack.callback(subprocess.run, ["ip", "netns", "del", space])
            self._devices[host] = device = os.open("/dev/net/tun", os.O_RDWR)
            self._stack.callback(os.close, device)
            fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
            for words in (
                f"link set {name} netns {space}",
                f"-n {space} link set lo up",
                f"-n {space} address add {address}/24 dev {name}",
                f"-n {space} link set {name} mtu {_MTU} txqueuelen 10000 up",
            ):
                subprocess.run(["ip", *words.split()], check=True)
        has_ended = threading.Event()
        (thread := threading.Thread(target=self._forward, args=(has_ended,))).start()
        self._stack.callback(thread.join)
        self._stack.callback(has_ended.set)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _forward(self, has_ended: threading.Event) -> None:
        by_address = {socket.inet_aton(address): host for host, address in self.addresses.items()}
        by_device = {device: host for host, device in self._devices.items()}
        queue: collections.deque[tuple[float, str, bytes]] = collections.deque()
        while not has_ended.is_set():
            wait = max(queue[0][0] - time.monotonic(), 0) if queue else 0.1
            for device in select.select(by_device, [], [], wait)[0]:
                packet = os.read(device, _MTU)
                link = by_device[device], by_address.get(packet[16:20])
                if link[1] and self.cut.isdisjoint(link):
                    self.sent[link] += len(packet)
                    queue.append((time.monotonic() + self.delay, link[1], packet))
            while queue and queue[0][0] <= time.monotonic():
                _, host, packet = queue.popleft()
                os.write(self._devices[host], packet)

    def address_of(self, host: str) -> str:
        """A host that has no namespace of its own runs in the first one."""
        return self.addresses.get(host, self.addresses[self.hosts[0]])

    def start(self, host: str, *words: Any, **options: Any) -> Any:
        """Run Python on a host, with a private working and temporary folder."""
        space = f"kmeans-{os.getpid()}-{host if host in self.hosts else self.hosts[0]}"
        private = 'mount -t tmpfs none "$TMPDIR" && cd "$TMPDIR" && exec "$@"'
        env = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()} | {
            "TMPDIR": self._folder,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "AWS_ENDPOINT_URL": f"http://{self.address_of('store')}:9000",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        command = ["ip", "netns", "exec", space, "sh", "-c", private, "sh", sys.executable, *words]
        options = options or {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = self._stack.enter_context(subprocess.Popen(map(str, command), env=env, **options))
        self._stack.callback(process.kill)
        return process

    def call(self, function: Any, *arguments: Any, on_line: Callable[[str], Any] = str) -> Any:
        """Call a function of this module on the host `command`, and return its JSON result."""
        code = f"import json, benchmarks.network as n; print(json.dumps(n.{function.__name__}"
        child = self.start("command", "-uc", f"{code}(*{arguments})))", stdout=subprocess.PIPE)
        for line in child.stdout:
            on_line(line.decode())
        assert child.wait() == 0
        return json.loads(line)


def _store_rows(n_rows: int, n_features: int, n_groups: int) -> None:
    import numpy as np
    import s3fs
    import zarr

    rng = np.random.default_rng(0)
    rows = rng.standard_normal((n_rows, n_features), np.float32)
    rows += rng.normal(0, 0.5, (n_groups, n_features))[rng.integers(n_groups, size=n_rows)]
    s3fs.S3FileSystem().mkdir("bucket")
    zarr.create_array("s3://bucket/x.zarr", data=rows, chunks=(n_rows // 32, n_features))


def _run_job(model: dict[str, Any], compute: dict[str, Any]) -> tuple[float, str]:
    """Print the job's messages. Return its seconds, and a digest of its model and labels."""
    import s3fs

    from kmeans_dask import Listener
    from kmeans_pipeline import run_job

    class Printer(Listener):
        notice = staticmethod(print)

    job = {"input": {"path": "s3://bucket/x.zarr"}, "model": model | {"previous": "none"}}
    job |= {"output": {"path": "s3://bucket/runs", "report": False}, "compute": compute}
    began = time.perf_counter()
    folder = run_job(job, force=True, listener=Printer()).run_dir
    seconds, fs = time.perf_counter() - began, s3fs.S3FileSystem(use_listings_cache=False)
    files = [*fs.find(f"{folder}/model.zarr"), *fs.find(f"{folder}/labels.zarr")]
    chunks = [file for file in files if not file.endswith("zarr.json")]  # Those name random keys.
    return seconds, hashlib.sha256(b"".join(sorted(map(fs.cat_file, chunks)))).hexdigest()


@contextlib.contextmanager
def _cluster(n_workers: int, delay: float | None, *shape: int) -> Iterator[tuple[Network, Any]]:
    """Yield a network that runs a cluster and holds rows, and a job's `compute` for it.

    Without a `delay`, everything is on one host.
    """
    workers = [f"worker{i}" for i in range(n_workers)]
    hosts = ["command"] if delay is None else ["command", "store", "scheduler", *workers]
    with Network(hosts, 0) as network:
        network.start("store", "-m", "moto.server", "-H", network.address_of("store"), "-p", 9000)
        address = f"tcp://{network.address_of('scheduler')}:8786"
        quiet = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        network.start("scheduler", "-m", "dask", "scheduler", "--host", address, *quiet)
        for host in workers:
            own = ["--host", network.address_of(host), "--nthreads", 1, "--no-nanny"]
            network.start(host, "-m", "dask", "worker", address, *own, *quiet)
        network.call(_store_rows, *shape)
        network.delay = delay or 0
        yield network, {"scheduler": address, "workers": n_workers, "timeout": 120}


def partition() -> None:
    """Cut a worker off in mid-fit and bring it back, with 20 ms of delay on every link."""
    model = {"n_clusters": 64, "init": "random", "tol": 0, "max_iter": 60}
    with _cluster(3, 0.02, 400_000, 32, 200) as (network, compute):
        expected, marks = network.call(_run_job, model, {})[1], {}

        def strike(line: str) -> None:
            if line.startswith("Iteration 5:"):
                network.cut.add("worker0")
            elif line.startswith("Iteration 15:"):
                network.cut.clear()
            if line.startswith("Iteration"):
                marks[len(marks) + 1] = network.sent["scheduler", "worker0"]

        seconds, found = network.call(_run_job, model, compute | {"timeout": 8}, on_line=strike)
        print_header(
            ["Seconds", "The bytes of a threaded run", "kB to the worker after its return"]
        )
        print_row([seconds, found == expected, (marks[len(marks)] - marks[15]) // 1000])
        assert found == expected


def delay() -> None:
    """Jobs on two workers, on loopback and across links of 1 ms, and an iteration's round trips."""
    print_header(["Seconds", "Loopback", "1 ms", "Ratio"])
    plain = {"n_clusters": 64, "init": "random", "tol": 0, "max_iter": 100}
    times: dict[str, list[float]] = collections.defaultdict(list)
    for one_way in (None, 0.001):
        with _cluster(2, one_way, 4_000_000, 32, 200) as (network, compute):
            runs = [network.call(_run_job, {"n_clusters": 64}, compute)[0] for _ in range(4)]
            times["A default job"].append(statistics.median(runs[1:]))
            seconds, step = _timed_iterations(network, plain, compute, network.delay)
            times["A job of 100 iterations"].append(seconds)
            times["One of those"].append(step)
            if one_way:
                slow = _timed_iterations(network, plain | {"max_iter": 20}, compute, 0.02)[1]
                quick = _timed_iterations(network, plain | {"max_iter": 20}, compute, 0)[1]
    for name, (near, far) in times.items():
        print_row([name, near, far, far / near])
    print(f"\nAn iteration takes {(slow - quick) / 0.04:.1f} round trips.")


def _timed_iterations(network: Network, model: Any, compute: Any, delay: float) -> Any:
    """Return the seconds of a job and of its median iteration, with `delay` during iterations."""
    usual, ends = network.delay, []

    def note(line: str) -> None:
        network.delay = delay if line.startswith("Iteration") else usual
        ends.extend([time.monotonic()] * line.startswith("Iteration"))

    seconds = network.call(_run_job, model, compute, on_line=note)[0]
    return seconds, statistics.median(b - a for a, b in itertools.pairwise(ends))


def traffic() -> None:
    """The megabytes on each host's link in an iteration, with k = 4,096 and 768 features."""
    print_header(["Workers", "Iteration", "Command in, out", "Scheduler", "The busiest worker"])
    model = {"n_clusters": 4096, "init": "random", "tol": 0, "max_iter": 5}
    for n_workers in (2, 8, 16):
        with _cluster(n_workers, 0, 65_536, 768, 2000) as (network, compute):
            marks: list[Any] = []

            def mark(line: str, marks: Any = marks, network: Network = network) -> None:
                if line.startswith("Iteration"):
                    marks.append(network.sent.copy())

            network.call(_run_job, model, compute, on_line=mark)
        for number in (2, 5):
            into, out = collections.Counter[str](), collections.Counter[str]()
            for link, n_bytes in (marks[number - 1] - marks[number - 2]).items():
                if "store" not in link:  # Those are checkpoints.
                    out[link[0]] += n_bytes
                    into[link[1]] += n_bytes
            busiest = max(network.hosts[3:], key=(into + out).get)
            hosts = ("command", "scheduler", busiest)
            cells = [f"{into[host] / 1e6:.1f}, {out[host] / 1e6:.1f}" for host in hosts]
            print_row([n_workers, number, *cells])


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that namespaces are removed.
    run_sections(__doc__, partition, delay, traffic)
