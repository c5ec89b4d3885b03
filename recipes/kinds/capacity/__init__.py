"""`capacity`: the highest rate that a replica bears, and the replicas that traffic needs."""
