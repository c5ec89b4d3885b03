"""How a checkpoint's config says that its weights and KV cache are stored."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal

from engine_bridge.checkpoint.config import ConfigValues

WeightFormat = Literal["16-bit", "fp8", "int4", "mxfp4", "nvfp4"]

# With the scales of the usual group sizes.
BITS: dict[WeightFormat, float] = {"16-bit": 16, "fp8": 8, "int4": 4.2, "mxfp4": 4.25, "nvfp4": 4.5}

_METHODS: dict[str, WeightFormat] = {"fp8": "fp8", "fbgemm_fp8": "fp8", "mxfp4": "mxfp4"}
_MODELOPT: dict[str, WeightFormat] = {"FP8": "fp8", "NVFP4": "nvfp4"}
_SCHEMES: dict[str, WeightFormat] = {"float8": "fp8", "int4": "int4", "float4": "nvfp4"}
_EXEMPTION_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")


@dataclass(frozen=True)
class Precision:
    weights: WeightFormat = "16-bit"
    activations: bool = False  # are quantised too, so that a card may multiply them faster
    fp8_cache: bool = False
    exempt: frozenset[str] = frozenset()  # modules that stay at 16 bits: names, globs or re:REGEX

    @cached_property
    def _patterns(self) -> list[str]:
        return [each for each in self.exempt if "*" in each or each.startswith("re:")]

    def of_module(self, name: str) -> WeightFormat:
        parts = name.split(".")
        paths = {
            ".".join(parts[first:end]) for end in range(len(parts) + 1) for first in range(end)
        }
        exempt = not self.exempt.isdisjoint(paths) or any(
            re.match(each[3:], name) if each.startswith("re:") else fnmatchcase(name, f"{each}*")
            for each in self._patterns
        )
        return "16-bit" if exempt else self.weights


def stored_precision(config: ConfigValues) -> Precision:
    """Reads a `quantization_config`. Raises ValueError for a format whose cost is not known."""
    if not config:
        return Precision()
    weights, activations = _format(config)
    exempt = set()
    for key in _EXEMPTION_KEYS:
        if not isinstance(names := config.get(key) or [], list):
            raise ValueError(f"{key} must be a list, not {names!r:.40}")
        exempt |= {re.sub(r"language_model\\?\.", "", str(name)) for name in names}
    cache_bits = config.table("kv_cache_scheme").get("num_bits")
    if cache_bits not in (None, 8):
        raise ValueError(f"a KV cache of {cache_bits!r:.40} bits cannot be estimated")
    fp8_cache = cache_bits == 8 or config.get("kv_cache_quant_algo") == "FP8"
    return Precision(weights, activations, fp8_cache, frozenset(exempt))


def _format(config: ConfigValues) -> tuple[WeightFormat, bool]:
    method = str(config.get("quant_method", "unnamed method"))
    if method in _METHODS:
        return _METHODS[method], method != "mxfp4"
    if method in ("awq", "gptq"):
        if (bits := config.count("bits")) == 4:
            return "int4", False
        method += f" with {bits} bits"
    elif method == "modelopt":
        if (algorithm := str(config.get("quant_algo"))) in _MODELOPT:
            return _MODELOPT[algorithm], True
        method += f" {algorithm}"
    elif method == "compressed-tensors":
        groups = config.table("config_groups")
        schemes = {_scheme(groups.table(name)) for name in groups}
        if len(schemes) == 1 and not config.table("sparsity_config"):
            ((scheme, activations),) = schemes
            if scheme in _SCHEMES:
                return _SCHEMES[scheme], activations
        method += f" {' and '.join(sorted(scheme for scheme, _ in schemes))}"
    raise ValueError(
        f"weights quantised by {method:.60} cannot be estimated; those in FP8, NVFP4, MXFP4 or "
        "4-bit integers can, with one format for the whole model and no sparsity"
    )


def _scheme(group: ConfigValues) -> tuple[str, bool]:
    weights = group.table("weights")
    return f"{weights.get('type')}{weights.get('num_bits')}", bool(group.get("input_activations"))
