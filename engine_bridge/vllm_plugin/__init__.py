"""stepdeck inside stock vLLM: a scheduler mixin in each engine core, and a middleware.

`middleware`, `engine` and `front` run in the API server, and the rest in each engine core.
"""

SCHEDULER = "engine_bridge.vllm_plugin.scheduler.VllmScheduler"
MIDDLEWARE = "engine_bridge.vllm_plugin.middleware.VllmMiddleware"

# Names a file that the launcher creates to have new requests refused, since vLLM's own shutdown
# would also end the routes from which the last events are read.
CLOSING_VARIABLE = "STEPDECK_VLLM_CLOSING"
REFUSAL = "stepdeck refuses to start: "  # in vLLM's log, before the cause
ONE_API_SERVER = (
    "several API servers would each have a boot and a policy of their own; "
    "start vLLM with --api-server-count 1"
)
