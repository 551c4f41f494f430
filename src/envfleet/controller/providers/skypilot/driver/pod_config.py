"""What envfleet asks of a pod, in the form of SkyPilot's `kubernetes.pod_config`. Both sides import this file."""

from typing import Any

# To make namespaces and mounts, to set up each rollout's network, and to measure the processes of another user.
CAPABILITIES = ["SYS_ADMIN", "NET_ADMIN", "SYS_PTRACE"]

# A container's own root is an overlay, on which no other can be written. `skynode/serve.py` looks for this folder.
NODE_DISK = "/var/lib/envfleet"

# The runtimes' default AppArmor profile forbids mounting, and their default seccomp profile `pivot_root`.
FOR_SANDBOX: dict[str, Any] = {
    "spec": {
        "containers": [
            {
                "securityContext": {
                    "capabilities": {"add": CAPABILITIES},
                    "seccompProfile": {"type": "Unconfined"},
                    "appArmorProfile": {"type": "Unconfined"},
                },
                "volumeMounts": [{"name": "envfleet", "mountPath": NODE_DISK}],
            }
        ],
        "volumes": [{"name": "envfleet", "emptyDir": {}}],
    }
}
IMAGES_NEED = (
    f"Image boxes need pods that add {', '.join(CAPABILITIES)}, which takes the Pod Security level `privileged`."
)
