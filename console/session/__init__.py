"""What one console holds: settings, feeds and the jobs that it started."""
