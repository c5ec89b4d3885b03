"""The installed version."""

from importlib.metadata import PackageNotFoundError, version


def stepdeck_version() -> str:
    try:
        return version("stepdeck")
    except PackageNotFoundError:  # a checkout, run in place
        return "unknown"
