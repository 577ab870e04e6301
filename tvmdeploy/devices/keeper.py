"""A small shell on the device that holds its lock for one job, and cleans up after it.

It does not depend on the host's ending well. When its input closes, or no heartbeat has come for
LEASE_S, it kills the job's processes, removes the job's folder and exits, which frees the lock.
"""

import contextlib
import getpass
import logging
import os
import shlex
import socket
import threading
import time

from tvmdeploy.devices import link as links
from tvmdeploy.devices.link import POLL_S, Link, Silence
from tvmdeploy.errors import DeviceError

HEARTBEAT_S = 2.0
LEASE_S = 60
FAREWELL_S = 5.0
_LOCK_POLL_S = 0.2

# mksh closes the descriptors above 2 for the programs it starts, so flock is given number 0.
# All users share the lock folder, so the holder's name is a link's text: it overwrites no file.
# A process counts as the job's only while it is in the job's folder, because ids are reused.
# One that is just starting can add a file while the folder is removed, so that is tried again.
_SCRIPT = r"""trap '' HUP PIPE
umask 077
[ -d "$lock" ] || problem=$(mkdir -m 777 "$lock" 2>&1) || [ -d "$lock" ] ||
  { echo "$problem" >&2; exit 1; }
[ -L "$lock" ] && { echo "$lock is a link" >&2; exit 1; }
exec 9<"$lock" || exit
stop() {
  for mark in "$folder"/.pid.*; do
    [ "/proc/${mark##*.}/cwd" -ef "$folder" ] && kill -9 "-${mark##*.}"
  done 2>/dev/null
}
trap 'for turn in 1 2 3; do stop; rm -rf "$folder" && break; done' EXIT
trap 'exit 1' INT TERM
while read -r -t "$lease" request; do
  case $request in
    beat) echo beat ;;
    confirm) echo confirmed ;;
    stop) stop; echo stopped ;;
    lock)
      flock -n 0 <&9
      case $? in
        0) ln -sfn "$holder" "$lock/holder" 2>/dev/null
           [ "$root" ] && [ -d "$root/runs" ] && rm -rf "$root/runs"
           mkdir -p "$folder" ${root:+"$root/store"} || exit
           echo "locked $folder" ;;
        1) echo "busy $(readlink "$lock/holder")" ;;
        *) exit 1 ;;
      esac ;;
  esac
done
"""

_log = logging.getLogger(__name__)


class Keeper:
    def __init__(self, link: Link, folder: str) -> None:
        """`folder` is a shell word, which may use $root."""
        self._link = link
        settings = f"folder={folder} lease={LEASE_S} holder={shlex.quote(_describe_holder())}"
        self._stream = link.start(f"root=\n{link.locate}\n{settings}\n{_SCRIPT}")
        self._silence = Silence(link)
        self._sending = threading.Lock()
        self._closing = threading.Event()
        threading.Thread(target=self._beat, name="tvmdeploy heartbeat", daemon=True).start()

    def lock(self, timeout_s: float) -> str:
        """Wait for the device to be free, then make the job's folder and return its path."""
        deadline = time.monotonic() + timeout_s
        announced = None
        while True:
            answer, _, detail = self._ask("lock").partition(" ")
            if answer == "locked":
                return detail
            holder = "".join(filter(str.isprintable, detail)) or "another job"
            if time.monotonic() >= deadline:
                raise DeviceError(
                    f"{self._link.name} is still in use by {holder} after {timeout_s:g} s. "
                    "End that job, or raise --lock-timeout."
                )
            if holder != announced:
                _log.warning("waiting for %s, which is in use by %s", self._link.name, holder)
                announced = holder
            time.sleep(_LOCK_POLL_S)

    def stop_processes(self) -> None:
        self._ask("stop")

    def confirm(self) -> None:
        """Raise DeviceError unless the job still has the device."""
        self._ask("confirm")

    def check(self) -> None:
        """Raise DeviceError if the device has gone, or has been silent for too long."""
        self._receive(0)

    def close(self) -> None:
        """End the job. Unless the device is silent, it is clean and free when this returns."""
        self._closing.set()
        try:
            with contextlib.suppress(DeviceError, TimeoutError), self._sending:
                self._stream.end_input()
                self._stream.wait(min(FAREWELL_S, links.SILENCE_S))
        finally:
            self._stream.close()

    def _ask(self, request: str) -> str:
        # If the shell has ended, its last words explain more than the failed write does.
        with contextlib.suppress(links.LinkLost):
            self._send(request)
        while (answer := self._receive(POLL_S)) is None:
            pass
        return answer

    def _receive(self, timeout_s: float) -> str | None:
        stream = self._stream
        stream.poll(timeout_s)
        while b"\n" in stream.stdout:
            self._silence.end()
            line, _, stream.stdout[:] = stream.stdout.partition(b"\n")
            if line != b"beat":
                return line.decode(errors="replace")
        if stream.status is not None:
            if problem := " ".join(stream.stderr.decode(errors="replace").split()):
                raise DeviceError(
                    f"cannot start a job on {self._link.name}: {problem}. Check that its storage "
                    "is writable and not full, and that it has flock."
                )
            raise self._link.lost(
                f"the device ended the job, as it does after {LEASE_S} s without a heartbeat"
            )
        self._silence.check()
        return None

    def _send(self, request: str) -> None:
        with self._sending:
            if not self._closing.is_set():
                self._stream.send(f"{request}\n".encode())

    def _beat(self) -> None:
        # The job's own thread meets the same failure, and reports it.
        with contextlib.suppress(DeviceError):
            while not self._closing.wait(HEARTBEAT_S):
                self._send("beat")


def _describe_holder() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = str(os.getuid())
    since = time.strftime("%H:%M:%S %Z")
    return f"process {os.getpid()} of {user}@{socket.gethostname()} (since {since})"
