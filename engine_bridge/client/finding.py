"""How a fleet's servers are found, as plain data that a child process can be given."""

from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from engine_bridge.client.fleet import Fleet
    from engine_bridge.client.keys import Keys


class FleetAddress(Struct, frozen=True):
    """The fields are the flags of the same names. One of `url`, `dns` and `pods` is set."""

    url: tuple[str, ...] = ()
    dns: tuple[str, ...] = ()
    pods: str | None = None
    namespace: str | None = None
    pod_port: int | str | None = None

    @property
    def flags(self) -> list[str]:
        """What names the same fleet on a command line."""
        once = {"pods": self.pods, "namespace": self.namespace, "pod-port": self.pod_port}
        return [
            *(f"--url={url}" for url in self.url),
            *(f"--dns={name}" for name in self.dns),
            *(f"--{flag}={value}" for flag, value in once.items() if value is not None),
        ]

    def open(self, keys: "Keys") -> "Fleet":
        """The caller closes it."""
        if self.pods is not None:
            from engine_bridge.client.pods import PodFleet  # its library is slow to import

            return PodFleet(self.pods, self.namespace, self.pod_port)
        from engine_bridge.client.dns import DnsFleet
        from engine_bridge.client.fleet import UrlFleet

        return DnsFleet(self.dns, keys) if self.dns else UrlFleet(self.url)
