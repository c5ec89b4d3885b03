"""An A/B test on live traffic: the two policies take turns, in slices of time."""
