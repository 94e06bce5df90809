"""The limits that the code declares, by their descriptions."""

from scripts.reference import limits

LIMITS = {limit.description: limit for limit in limits()}
