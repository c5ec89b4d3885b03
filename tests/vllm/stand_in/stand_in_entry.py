"""vLLM calls this before it has a platform, so it may import nothing of vLLM's."""


def platform_class():
    return "stand_in_platform.StandInPlatform"
