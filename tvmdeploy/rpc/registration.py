"""Keeping one server's entry at a tracker up to date."""

import logging
import socket
import time

from tvmdeploy.errors import DeviceError
from tvmdeploy.rpc.tracker_client import Address, TrackerClient

CHECK_S = 0.5
# A client that took a key from the tracker has this long to use it.
CLAIM_S = 5.0

_log = logging.getLogger(__name__)


class Registration:
    """Call `update` often, from one thread. It outlasts any restart of the tracker."""

    def __init__(self, tracker: Address, key: str, server: Address, device: str) -> None:
        self._tracker, self._key, self._device = tracker, key, device
        # A server on every interface is best reached the way that the tracker sees it.
        self._host = None if server[0] == "0.0.0.0" else server[0]
        self._port = server[1]
        self._client: TrackerClient | None = None
        self._offered: str | None = None
        self._checked_at = self._unclaimed_at = 0.0

    @property
    def is_registered(self) -> bool:
        return self._client is not None

    def close(self) -> None:
        if self._client:
            self._client.close()
        self._client = self._offered = None

    def update(self, secret: str | None) -> bool:
        """`secret` admits the server's next client, and is None while it is busy.

        Returns whether a client has taken it and stayed away, so that the server needs a new one.
        """
        is_due = time.monotonic() - self._checked_at >= CHECK_S
        if is_due:
            self._checked_at = time.monotonic()
        try:
            if self._client is None and is_due:
                self._connect()
            return self._client is not None and self._offer(self._client, secret, is_due)
        except DeviceError as error:
            _log.log(logging.WARNING if self._client else logging.DEBUG, "%s", error)
            self.close()
            return False

    def _connect(self) -> None:
        self._client = TrackerClient(self._tracker)
        machine = socket.gethostname() if self._device == "local" else None
        details = {"device": self._device, "machine": machine}
        self._client.introduce(self._key, self._host, self._port, tvmdeploy=details)

    def _offer(self, client: TrackerClient, secret: str | None, is_due: bool) -> bool:
        match_key = f"{self._key}:{secret}"
        if secret is not None and secret != self._offered:
            client.offer(self._key, self._host, self._port, match_key)
            self._offered, self._unclaimed_at = secret, time.monotonic()
        # Asking is also how we notice that the tracker has gone.
        elif is_due and (client.is_on_offer(match_key) or secret is None):
            self._unclaimed_at = time.monotonic()
        elif is_due:
            return time.monotonic() - self._unclaimed_at > CLAIM_S
        return False
