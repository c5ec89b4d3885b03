"""An A/B test on recorded traffic, in a simulator fitted to the recording."""
