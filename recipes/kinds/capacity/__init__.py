"""`capacity`: the highest rate that a replica sustains, and the replicas that traffic needs."""
