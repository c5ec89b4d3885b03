"""The API server: HTTP, text and the telemetry ring, in front of the engine cores."""
