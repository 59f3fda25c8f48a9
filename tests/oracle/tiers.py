"""The back ends that a device has, by the names that /admin/status gives them."""

from harness import PATIENT, workers

DEVICE_TIERS = {"cpu": ["cpu"], "cuda": ["cuda-sm90", "cuda"]}


def server_config(tier, roles, blocks):
    """The pools are fixed, so that workers can share a card with each other and with PyTorch."""
    return {
        "workers": workers(*roles, device="cpu" if tier == "cpu" else "cuda:0"),
        "cache": {"blocks": blocks},
        **PATIENT,
        **({"cuda": {"portable": True}} if tier == "cuda" else {}),
    }
