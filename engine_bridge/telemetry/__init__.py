"""What events mean: step totals, token gaps, a request's life, histograms and percentiles."""
