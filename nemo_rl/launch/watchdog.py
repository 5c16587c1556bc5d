"""Ends every rank when one fails, and shows the first cause once.

Each rank keeps a plain socket to rank 0, watched by a thread. The kernel closes it when a process
dies, so there are no heartbeats for a busy rank to miss, and it works while the main thread hangs
in a collective.
"""

import contextlib
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from nemo_rl.errors import MEMORY_ADVICE, UserError, exits, explain, record_failure
from nemo_rl.launch.ranks import RankInfo
from nemo_rl.processes import kill_descendants

_CONNECT_SECONDS = 120
_LOST_PEER = ("gloo", "NCCL", "Connection reset", "Connection closed", "Broken pipe")


class Watchdog:
    def __init__(self, rank_info: RankInfo, children: list[subprocess.Popen[bytes]]) -> None:
        self._rank_info, self._children = rank_info, children
        self._peers: dict[socket.socket, int] = {}
        self._ending = threading.Lock()
        self._finishing, self._closed = False, threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        exits.append(self.fail)

    def connect(self, from_first: Callable[[Callable[[], Any]], Any]) -> None:
        """The port is open only until every rank has shown it the secret."""
        place, peers = self._rank_info, {}
        if place.rank:
            port, secret = from_first(lambda: None)
            peer = socket.create_connection((place.address if place.nodes > 1 else "127.0.0.1", port), _CONNECT_SECONDS)
            peer.sendall(secret + place.rank.to_bytes(4))
            peers[peer] = 0
        else:
            both = place.nodes > 1 and socket.has_dualstack_ipv6()
            host, family = "" if place.nodes > 1 else "127.0.0.1", socket.AF_INET6 if both else socket.AF_INET
            with socket.create_server((host, 0), family=family, backlog=place.world, dualstack_ipv6=both) as server:
                server.settimeout(_CONNECT_SECONDS)
                _, secret = from_first(lambda: (server.getsockname()[1], secrets.token_bytes(16)))
                while len(peers) < place.world - 1:
                    peer = server.accept()[0]
                    peer.settimeout(5)
                    with contextlib.suppress(OSError):
                        if (greeting := peer.recv(20, socket.MSG_WAITALL))[:16] == secret:
                            peers[peer] = int.from_bytes(greeting[16:])
        for peer in peers:  # a node that vanishes closes nothing, so probe it: 10 + 8 * 5 seconds
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPCNT, 8), (socket.TCP_KEEPINTVL, 5)):
                peer.setsockopt(socket.IPPROTO_TCP, option, value)
        self._peers = peers

    def close(self, barrier: Callable[[], Any]) -> None:
        self._finishing = True
        barrier()
        self._closed.set()
        self._watcher.join()
        exits.remove(self.fail)
        for peer in self._peers:
            peer.close()

    def fail(self, error: BaseException) -> NoReturn:
        """Report an error of this rank, and exit."""
        rank, text = self._rank_info.rank, explain(error)
        if not isinstance(error, UserError):
            if any(sign in str(error) for sign in _LOST_PEER):
                time.sleep(3)  # most likely the echo of another rank's failure, which should be heard first
            text = f"on rank {rank}: {text}"
        if rank and self._peers:
            with contextlib.suppress(OSError):
                next(iter(self._peers)).sendall(text.encode(errors="replace"))
            time.sleep(15)  # rank 0 answers, and the watcher exits
        self._end(text)

    def _watch(self) -> None:
        rank = self._rank_info.rank
        while not self._closed.wait(0.1):
            poller, peers = select.poll(), {peer.fileno(): peer for peer in self._peers}
            for descriptor in peers:
                poller.register(descriptor, select.POLLIN)
            for descriptor, _ in poller.poll(0):
                try:
                    message = peers[descriptor].recv(1 << 20).decode(errors="replace")
                except OSError:
                    message = ""
                if message:
                    self._end(None if rank else message)
                if not self._finishing:
                    self._end(self._death(self._peers[peers[descriptor]]) if rank <= 1 else None)
            for number, child in enumerate(self._children, rank + 1):
                if not self._peers and child.poll() is not None:
                    self._end(self._death(number))

    def _death(self, rank: int) -> str:
        text, index = f"rank {rank} died", rank - self._rank_info.rank - 1
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = self._children[index].wait(2) if 0 <= index < len(self._children) else None
            if code is not None and code != -signal.SIGKILL:
                return f"{text} with exit code {code}" if code >= 0 else f"{text}: {signal.strsignal(-code)}"
        return f"{text}: it was killed, perhaps for lack of memory, or its node is lost.\n{MEMORY_ADVICE}"

    def _end(self, cause: str | None) -> NoReturn:
        self._ending.acquire()  # never released: a second cause waits here for the exit
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            if cause:
                print(f"\nerror: {cause}", file=sys.stderr, flush=True)
        for peer in self._peers if self._rank_info.rank == 0 else ():
            with contextlib.suppress(OSError):
                peer.sendall(b"!")
        kill_descendants()
        for child in self._children:
            child.wait()
        if cause:
            record_failure(cause)
        os._exit(1)
