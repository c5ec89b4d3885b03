"""The inference engine, the vLLM plug-in, and the protocol and client that reach both."""
