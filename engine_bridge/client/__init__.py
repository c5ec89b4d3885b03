"""Talk to a running engine, or start one."""

from engine_bridge.client.engine import EngineClient

__all__ = ["EngineClient"]
