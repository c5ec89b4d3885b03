"""stepdeck inside stock vLLM: a scheduler mixin in each engine core, and a middleware.

`middleware`, `engine` and `front` run in the API server, and the rest in each engine core.
"""

SCHEDULER = "engine_bridge.vllm_plugin.scheduler.VllmScheduler"
MIDDLEWARE = "engine_bridge.vllm_plugin.middleware.VllmMiddleware"

# Names a file that the launcher creates to have new requests refused, since vLLM's own shutdown
# would also end the routes from which the last events are read.
CLOSING_VARIABLE = "STEPDECK_VLLM_CLOSING"
# Set to 1, it keeps vLLM from logging a line for each step under
# --enable-logging-iteration-details, so that the flag only turns on its device timing.
QUIET_VARIABLE = "STEPDECK_VLLM_QUIET_STEPS"
REFUSAL = "stepdeck refuses to start: "  # in vLLM's log, before the cause
ONE_API_SERVER = (
    "several API servers would each have a boot and a policy of their own; "
    "start vLLM with --api-server-count 1"
)
ELASTIC_RANKS = (
    "with --enable-elastic-ep ranks come and go, and a switch or a recording would miss some"
)
# A request's tenant reaches its engine core under this name among its trace headers.
TENANT_FIELD = "stepdeck-tenant"
