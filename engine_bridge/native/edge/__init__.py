"""The edge process: HTTP, text and the telemetry ring, in front of the step processes."""
