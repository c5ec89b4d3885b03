"""The lease's own rules, on a clock that the test moves."""

import pytest

from engine_bridge.control.lease import Leases
from engine_bridge.protocol.errors import Busy
from engine_bridge.protocol.policy import Policy


def test_a_late_renewal_does_not_put_off_the_restore():
    now = [0.0]
    leases = Leases(lambda: now[0])
    leases.claim("canary", 6, Policy(), restores=True)
    now[0] = 7
    with pytest.raises(Busy, match="has ended"):
        leases.claim("canary", 6, Policy(chunk=100), restores=True)
    assert leases.current(Policy(chunk=100)).expired
